"""What the connector's half in the scheduler tells the ranks at each step, and what they tell it back."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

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


class Expect(NamedTuple):
    """`source` is a ticket, or why there is none."""

    request: str
    tokens: int
    digest: bytes
    source: Ticket | str


class Load(NamedTuple):
    request: str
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
    idle: bool = False
    """The engine has nothing to do but wait for a load."""


@dataclass
class News(KVConnectorWorkerMetadata):
    """Every rank counts the offers that have ended. The rest comes from rank 0."""

    ended: Counter[str] = field(default_factory=Counter)
    address: str = ""
    answered: list[str] = field(default_factory=list)
    """The requests whose offers have come, or never will."""
    flows: dict[str, list[dict[str, Any]]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.ended or self.address or self.answered or self.flows)

    def aggregate(self, other: "News") -> "News":
        address = self.address or other.address
        return News(self.ended + other.ended, address, self.answered + other.answered, self.flows | other.flows)
