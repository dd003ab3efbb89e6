"""How a receiving worker's ranks agree. Rank 0 names each transfer and decides it; the others report and follow."""

import secrets
from collections import defaultdict
from collections.abc import Callable
from itertools import count

from transceiver.control import messages as m
from transceiver.errors import TransferError
from transceiver.receiving.incoming import Incoming, Receipt
from transceiver.settings import Settings
from transceiver.transfer import UsedKeys

Send = Callable[[object], None]


class Leader:
    """Commits when every rank has landed its pieces, and aborts at the first failure."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._epoch = secrets.token_bytes(8)
        self._serial = count()
        self._followers: dict[int, Send] = {}
        self._backlog: dict[int, list[m.Message]] = defaultdict(list)
        self._open: dict[bytes, tuple[Incoming, dict[int, m.Report]]] = {}

    def join(self, rank: int, send: Send) -> None:
        self._followers[rank] = send
        for message in self._backlog.pop(rank, []):
            send(message)

    def begin(self, incoming: Incoming) -> None:
        id = self._epoch + next(self._serial).to_bytes(8)
        self._open[id] = (incoming, {})
        self._tell(m.Begin(incoming.key, id, incoming.timeout))
        incoming.begin(id)

    def report(self, report: m.Report, rank: int = 0) -> None:
        if report.id not in self._open:
            return
        incoming, reports = self._open[report.id]
        if reports and not report.failure and report.replica != next(iter(reports.values())).replica:
            odd = TransferError(f"the receiver's ranks disagree on the replica that takes {report.key!r}")
            report = m.Report(report.key, report.id, m.Failure.of(odd))
        reports[rank] = report
        if report.failure or len(reports) == self._ranks:
            del self._open[report.id]
            # This rank's caller hears first, since it has the first token to give out.
            if report.failure:
                incoming.decide(report.failure.error())
            else:
                incoming.decide(None, _receipt(reports))
            self._tell(m.Verdict(report.key, report.id, report.failure))

    def tick(self) -> None:
        """Each open transfer has its own deadline."""

    def _tell(self, message: m.Message) -> None:
        for rank in range(1, self._ranks):
            if rank in self._followers:
                self._followers[rank](message)
            else:
                self._backlog[rank].append(message)


def _receipt(reports: dict[int, m.Report]) -> Receipt:
    flows: tuple[m.Flow, ...] = ()
    seconds = 0.0
    for rank in range(len(reports)):
        flows += reports[rank].flows
        seconds = max(seconds, reports[rank].seconds)
    return Receipt(flows, seconds)


class Follower:
    """Matches what rank 0 says of a key with this rank's own `expect` of it, whichever comes first."""

    def __init__(self, send: Send, settings: Settings, used: UsedKeys) -> None:
        self._send = send
        self._settings = settings
        self._used = used
        self._open: dict[str, Incoming] = {}
        self._early: dict[str, tuple[float, m.Begin | m.Verdict]] = {}
        self._unnamed: dict[str, tuple[float, m.Failure]] = {}
        """Why transfers ended here before rank 0 had named them, to tell it when it does."""

    def begin(self, incoming: Incoming) -> None:
        self._open[incoming.key] = incoming
        if incoming.key in self._early:
            self.hear(self._early.pop(incoming.key)[1])

    def report(self, report: m.Report) -> None:
        if report.failure and not report.id:
            self._unnamed[report.key] = (self._settings.clock() + self._settings.timeout, report.failure)
        self._send(report)

    def hear(self, message: m.Begin | m.Verdict) -> None:
        incoming = self._open.get(message.key)
        if not incoming and message.key not in self._used:
            patience = max(self._settings.timeout, message.timeout if isinstance(message, m.Begin) else 0)
            self._early[message.key] = (self._settings.clock() + patience, message)
        elif isinstance(message, m.Verdict):
            if incoming and incoming.id in (None, message.id):
                incoming.decide(message.failure.error() if message.failure else None)
        elif incoming and incoming.id is None and not incoming.error:
            incoming.begin(message.id)
        else:
            gone = m.Failure.of(TransferError(f"a receiving rank has already ended transfer {message.key!r}"))
            self._send(m.Report(message.key, message.id, self._unnamed.pop(message.key, (0, gone))[1]))

    def tick(self) -> None:
        now = self._settings.clock()
        self._open = {key: incoming for key, incoming in self._open.items() if not incoming.done}
        self._early = {key: entry for key, entry in self._early.items() if entry[0] > now}
        self._unnamed = {key: entry for key, entry in self._unnamed.items() if entry[0] > now}
