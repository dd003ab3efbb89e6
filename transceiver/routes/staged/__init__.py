"""The staged route, which users know as `ucx`: the sender packs chunks into its buffer, and the receiver reads them."""
