"""What a host and its links can do: `host` looks, `routes` tries both routes here, and `link` times two workers."""
