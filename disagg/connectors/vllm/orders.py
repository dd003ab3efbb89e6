"""What the connector's half in the scheduler tells the ranks at each step, and what they tell it back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

from disagg.connectors.notices import Notice
from disagg.connectors.vllm.tickets import Ticket

BlockIds = list[list[int]]
"""A list for each of vLLM's cache groups."""


class Offer(NamedTuple):
    key: str
    tokens: int


class Progress(NamedTuple):
    """After this step the offer has these blocks too, and the KV of so many tokens. A digest ends it."""

    key: str
    blocks: BlockIds
    tokens: int
    digest: bytes | None
    by_layer: bool
    """A receiver is waiting, so layers may leave in mid-step."""
    with_states: bool
    """Each state is final once its layer has run."""


class Expect(NamedTuple):
    """`id` names the load from here on. `source` is a ticket, or why there is none. Its notices go to `inbox`."""

    id: str
    request: str
    tokens: int
    digest: bytes
    source: Ticket | str
    inbox: str


class Load(NamedTuple):
    id: str
    have: int
    blocks: BlockIds


@dataclass
class Orders(KVConnectorMetadata):
    """For every rank, to be carried out in this order."""

    offers: list[Offer] = field(default_factory=list)
    withdrawals: list[str] = field(default_factory=list)
    expects: list[Expect] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    cancels: list[str] = field(default_factory=list)
    progress: list[Progress] = field(default_factory=list)
    tell_address: bool = False


@dataclass
class News(KVConnectorWorkerMetadata):
    """Every rank counts the offers that have ended, and gives notices of its loads. Rank 0 gives the address."""

    ended: Counter[str] = field(default_factory=Counter)
    address: str = ""
    notices: list[Notice] = field(default_factory=list)
    expecting: bool = False
    """After a step that computes nothing, vLLM calls the scheduler's half only if there is news. This is some."""

    def __bool__(self) -> bool:
        return bool(self.ended or self.address or self.notices or self.expecting)

    def aggregate(self, other: "News") -> "News":
        address, expecting = self.address or other.address, self.expecting or other.expecting
        return News(self.ended + other.ended, address, self.notices + other.notices, expecting)
