class DisaggError(Exception):
    """A failure that one line explains: its cause, and what to do about it."""
