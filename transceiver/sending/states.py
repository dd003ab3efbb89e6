"""The state machine of one offer on one rank. An event goes in, and the next state and its actions come out."""

from enum import IntEnum, auto


class State(IntEnum):
    UNWANTED = auto()
    """No receiver has asked for the offer, and the caller has not sealed it."""
    SEALED = auto()
    """The caller has released everything, and no receiver has asked yet."""
    WANTED = auto()
    """A receiver has the offer, and the caller has more to release."""
    COLLECTING = auto()
    """A receiver has the offer, and the caller has released everything."""
    COMMITTED = auto()
    FAILED = auto()


class Event(IntEnum):
    WANT = auto()
    ADVANCE = auto()
    SEAL = auto()
    COMMIT = auto()
    """A receiving rank says that its worker has committed."""
    FAIL = auto()
    """A cancel on either side, a deadline, a lost receiver or a failed copy."""


class Action(IntEnum):
    SHOW = auto()
    """Send the offer to the receiving rank that has asked for it."""
    ANNOUNCE = auto()
    """Tell each receiving rank how much is released now."""
    END = auto()
    """Take the lease back, and give the blocks to the caller. It comes first, so no failure to send can skip it."""
    REVOKE = auto()
    """Tell each receiving rank that the offer has failed."""


_TRANSITIONS: dict[tuple[State, Event], tuple[State, tuple[Action, ...]]] = {
    (State.UNWANTED, Event.WANT): (State.WANTED, (Action.SHOW,)),
    (State.UNWANTED, Event.SEAL): (State.SEALED, ()),
    (State.UNWANTED, Event.FAIL): (State.FAILED, (Action.END,)),
    (State.SEALED, Event.WANT): (State.COLLECTING, (Action.SHOW,)),
    (State.SEALED, Event.FAIL): (State.FAILED, (Action.END,)),
    (State.WANTED, Event.WANT): (State.WANTED, (Action.SHOW,)),
    (State.WANTED, Event.ADVANCE): (State.WANTED, (Action.ANNOUNCE,)),
    (State.WANTED, Event.SEAL): (State.COLLECTING, (Action.ANNOUNCE,)),
    (State.WANTED, Event.FAIL): (State.FAILED, (Action.END, Action.REVOKE)),
    (State.COLLECTING, Event.WANT): (State.COLLECTING, (Action.SHOW,)),
    (State.COLLECTING, Event.COMMIT): (State.COMMITTED, (Action.END,)),
    (State.COLLECTING, Event.FAIL): (State.FAILED, (Action.END, Action.REVOKE)),
}

AWAITED = {
    State.UNWANTED: "the caller to release more, or for a receiver to ask for it",
    State.SEALED: "a receiver to ask for it",
    State.WANTED: "the caller to release more, or for its receiver to renew it",
    State.COLLECTING: "its receiver to collect it or to renew it",
}
"""What an offer waits for in each state in which it can time out."""


def step(state: State, event: Event) -> tuple[State, tuple[Action, ...]]:
    """An event that the table does not list for a state changes nothing."""
    return _TRANSITIONS.get((state, event)) or (state, ())
