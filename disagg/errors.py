import re


class DisaggError(Exception):
    """A failure that one line explains: its cause, and what to do about it."""


class NotANumber(DisaggError):
    """The model's output is NaN. Another attempt would give the same."""


def cause_of(error: Exception) -> str:
    """Its kind as one word, like `peer_lost`."""
    return re.sub("(?<=.)(?=[A-Z])", "_", type(error).__name__).lower()
