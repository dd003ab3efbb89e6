"""The direct route: the receiver maps the sender's pool and reshards straight out of it, with no message."""
