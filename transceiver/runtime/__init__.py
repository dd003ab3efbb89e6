"""A rank's event loop, and calls into compiled code."""
