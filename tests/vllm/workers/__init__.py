"""Times our workers beside vLLM: one server against one, and a pair against a pair."""
