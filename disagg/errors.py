class DisaggError(Exception):
    """A failure that one line explains: its cause, and what to do about it."""


class NotANumber(DisaggError):
    """The model's output is NaN. Another attempt would give the same."""
