"""The prefix tree. Each node is one block of tokens, and holds whatever is cached for the prefix that ends there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field


@dataclass(eq=False, slots=True)
class Item:
    """A KV block or a state. It is live while a request holds it, and after that cached if a node has it."""

    group: int
    number: int
    holders: int = 0
    node: "Node | None" = None
    on_host: bool = False
    since: int = 0
    """If set, a block is empty before this token, since the window that was sent began there."""
    worth: float = 0.0
    """The computation that it saves for each byte that it takes, where a KV block's is 1."""


@dataclass(eq=False, slots=True)
class Node:
    """Children are keyed by their tokens themselves, so no hash collision can give a false hit."""

    parent: "Node | None" = None
    label: object = None
    children: dict[object, "Node"] = field(default_factory=dict)
    items: dict[int, Item] = field(default_factory=dict)
    """By group. A state here is a snapshot, valid after this node's last token."""
    growing: int = 0
    """How many requests will add their next block under this node."""

    def child(self, label: object) -> "Node":
        if label not in self.children:
            self.children[label] = Node(self, label)
        return self.children[label]

    def follow(self, labels: Iterator[object]) -> list["Node"]:
        """The nodes along those labels, as far as they exist."""
        path, node = [], self
        for label in labels:
            if label not in node.children:
                break
            node = node.children[label]
            path.append(node)
        return path

    def below(self, levels: int) -> list["Node"]:
        """This node and those under it, that many levels in all."""
        found, level = [], [self]
        for _ in range(levels):
            found += level
            level = [child for node in level for child in node.children.values()]
        return found

    def cut(self) -> Iterator["Node"]:
        """Take this node and all below it out of the tree. A node with no parent is dead, unless it is the root."""
        if self.parent:
            del self.parent.children[self.label]
        pending = [self]
        while pending:
            node = pending.pop()
            pending.extend(node.children.values())
            node.parent, node.children = None, {}
            yield node


def blocks_of(tokens: Sequence[int], size: int, first: int = 0) -> Iterator[tuple[int, ...]]:
    """The whole blocks, from that one on."""
    return (tuple(tokens[start : start + size]) for start in range(first * size, len(tokens) - size + 1, size))
