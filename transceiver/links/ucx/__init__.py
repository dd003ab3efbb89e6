"""The link over UCX."""
