"""`make bench-vllm` and `make bench-vllm-gpu`: this connector beside vLLM's own."""
