"""The control plane: sockets, messages, addresses and secrets."""
