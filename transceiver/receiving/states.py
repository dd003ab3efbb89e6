"""The state machine of one incoming transfer. An event goes in, and the next state and its actions come out."""

from enum import IntEnum, auto


class State(IntEnum):
    EXPECTED = auto()
    OFFERED = auto()
    """Every source has offered the request, and the caller has not reserved blocks yet."""
    RESERVED = auto()
    """The caller has reserved blocks before every source has offered the request."""
    RECEIVING = auto()
    LANDED = auto()
    """This rank has all its bytes and has told rank 0, which may commit on that word."""
    APPEALED = auto()
    """This rank has landed and has then asked rank 0 to abort. It follows the verdict, whichever that is."""
    DRAINING = auto()
    """The transfer has failed, and copies into its blocks are still under way."""
    COMMITTED = auto()
    FAILED = auto()


class Event(IntEnum):
    OFFER = auto()
    """The last source's offer has come."""
    RESERVE = auto()
    LAND = auto()
    """Every byte is here, sealed and vouched for."""
    FAIL = auto()
    """A cancel, a wrong checksum, a failed copy or a lost sender."""
    REVOKE = auto()
    """A source has taken its offer back."""
    TIME_OUT = auto()
    ABANDON = auto()
    """This rank is stopping, and can wait for no verdict."""
    COMMIT = auto()
    ABORT = auto()
    """With `COMMIT`, rank 0's two verdicts."""
    DRAIN = auto()
    """The last copy is done."""


class Action(IntEnum):
    NOTIFY = auto()
    """Tell the caller that the request is on offer."""
    START = auto()
    """Have the routes bring the bytes."""
    REPORT_LANDING = auto()
    """Tell rank 0 that this rank has landed."""
    REPORT_FAILURE = auto()
    """Tell rank 0 of the failure."""
    SETTLE = auto()
    """Record the outcome, and stop the routes."""
    CLOSE = auto()
    """Tell the sources the outcome."""
    END = auto()
    """Give the blocks to the caller."""
    GIVE_UP = auto()
    """Stop the whole rank. Rank 0 may have committed, so failing this transfer alone could leave the ranks at odds."""


_NOT_LANDED = (State.EXPECTED, State.OFFERED, State.RESERVED, State.RECEIVING)
UNDECIDED = (*_NOT_LANDED, State.LANDED, State.APPEALED)
ON_OFFER = (State.OFFERED, State.RECEIVING, State.LANDED, State.APPEALED, State.COMMITTED)

_FAIL_HERE = (Action.SETTLE, Action.CLOSE, Action.REPORT_FAILURE)

_RULES: list[tuple[tuple[State, ...], tuple[Event, ...], State, tuple[Action, ...]]] = [
    ((State.EXPECTED,), (Event.OFFER,), State.OFFERED, (Action.NOTIFY,)),
    ((State.EXPECTED,), (Event.RESERVE,), State.RESERVED, ()),
    ((State.OFFERED,), (Event.RESERVE,), State.RECEIVING, (Action.START,)),
    ((State.RESERVED,), (Event.OFFER,), State.RECEIVING, (Action.NOTIFY, Action.START)),
    ((State.RECEIVING,), (Event.LAND,), State.LANDED, (Action.REPORT_LANDING,)),
    ((State.LANDED, State.APPEALED), (Event.COMMIT,), State.COMMITTED, (Action.SETTLE, Action.END, Action.CLOSE)),
    (_NOT_LANDED, (Event.FAIL, Event.REVOKE, Event.TIME_OUT), State.DRAINING, _FAIL_HERE),
    # Once every byte is here and vouched for, the sender's blocks no longer matter. So a revocation changes nothing.
    ((State.LANDED,), (Event.FAIL, Event.TIME_OUT), State.APPEALED, (Action.REPORT_FAILURE,)),
    ((State.APPEALED,), (Event.TIME_OUT,), State.APPEALED, (Action.GIVE_UP,)),
    (UNDECIDED, (Event.ABANDON,), State.DRAINING, _FAIL_HERE),
    (UNDECIDED, (Event.ABORT,), State.DRAINING, (Action.SETTLE, Action.CLOSE)),
    ((State.DRAINING,), (Event.DRAIN,), State.FAILED, (Action.END,)),
]
"""In any of these states, any of these events leads to that state, with those actions."""

_TRANSITIONS = {
    (state, event): (following, actions)
    for states, events, following, actions in _RULES
    for state in states
    for event in events
}


def step(state: State, event: Event) -> tuple[State, tuple[Action, ...]]:
    """An event that the rules do not list for a state changes nothing."""
    return _TRANSITIONS.get((state, event)) or (state, ())
