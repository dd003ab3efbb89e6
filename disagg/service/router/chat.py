"""A chat's tokens. Only its template may write a special token: one that a message spells is tokenised as text.

The template sees a stand-in for the first character of each such spelling. The special tokens that remain in its output
are then its own, and get aliases that no client can know. A copy of the tokenizer takes only those aliases for special.
"""

import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import filterfalse, islice
from typing import Any

from tokenizers import AddedToken, Tokenizer

from disagg.service.errors import Failure

Messages = list[dict[str, str]]
Encode = Callable[[Tokenizer, str], list[int]]

ALIAS_LENGTH = 40
_PRIVATE_USE = range(0xF0000, 0x10FFFE)


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        special = {id: token for id, token in self._backend.get_added_tokens_decoder().items() if token.special}
        self._spellings = {id: token.content for id, token in special.items()}
        self._pattern = _any_of(self._spellings.values())
        self._initials = sorted({spelling[0] for spelling in self._spellings.values()})
        # Digits pass through every normaliser unchanged.
        self._aliases = {text: f"{secrets.randbits(128):0{ALIAS_LENGTH}}" for text in self._spellings.values()}
        self._as_text = Tokenizer.from_str(self._backend.to_str())
        self._as_text.encode_special_tokens = True
        self._as_text.add_tokens([_renamed(token, self._aliases[token.content]) for token in special.values()])
        self._real_ids = {self._as_text.token_to_id(self._aliases[text]): id for id, text in self._spellings.items()}

    def encode(self, messages: Messages, encode: Encode) -> list[int]:
        """`encode` applies a tokenizer to a text, and may refuse one that is too long."""
        text = self._render(messages)
        ids = encode(self._backend, text)
        found = Counter(self._spellings[id] for id in ids if id in self._spellings)
        edge, *spare = _unused_characters(1 + len(self._initials), [text, *(v for m in messages for v in m.values())])
        stand_ins = dict(zip(self._initials, spare, strict=True))
        # A template may join a token from parts, as when it removes a word from between them. Here it cannot.
        sealed = self._render(_change(messages, lambda value: _fenced(_swap(value, stand_ins), edge)))
        own = Counter(self._pattern.findall(sealed))
        written = _any_of(own)
        spelled = re.compile(f"(?={written.pattern}).", re.DOTALL)
        hidden = _change(messages, lambda value: spelled.sub(lambda match: stand_ins[match[0]], value))
        if hidden == messages and found <= own:
            return ids
        # The template gets the messages as they are wherever it can, since it may look for tags in them.
        if not Counter(written.findall(text := self._render(hidden))) <= own:
            text = sealed
        text = written.sub(lambda match: self._aliases[match[0]], text)
        return self._real(encode(self._as_text, _swap(text, {edge: ""} | {v: k for k, v in stand_ins.items()})))

    def _render(self, messages: Messages) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # A template may raise anything.
            raise Failure("invalid_request", f"the model's chat template refuses this: {error}", "messages") from error

    def _real(self, ids: list[int]) -> list[int]:
        """Some vocabularies have a special token as an ordinary piece too, and would build it from the text."""
        for id in (self._spellings.keys() & set(ids)) - {self._tokenizer.unk_token_id}:
            reason = f"this model's tokenizer cannot write {self._spellings[id]!r} as text; leave it out"
            raise Failure("invalid_request", reason, "messages")
        return [self._real_ids.get(id, id) for id in ids]


def _unused_characters(count: int, texts: list[str]) -> list[str]:
    used = set().union(*(text for text in texts if not text.isascii()))
    unused = list(islice(filterfalse(used.__contains__, map(chr, _PRIVATE_USE)), count))
    if len(unused) < count:
        raise Failure("invalid_request", "the messages use every private-use character; leave some out", "messages")
    return unused


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """The longest wins, as in the tokenizer. With none it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _renamed(token: AddedToken, alias: str) -> AddedToken:
    return AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)


def _change(messages: Messages, change: Callable[[str], str]) -> Messages:
    return [{key: value if key == "role" else change(value) for key, value in each.items()} for each in messages]


def _swap(text: str, replacements: dict[str, str]) -> str:
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def _fenced(text: str, edge: str) -> str:
    """With a mark at each end of its words, inside the white space that a template may trim."""
    words = text.strip()
    return text.replace(words, f"{edge}{words}{edge}", 1) if words else text
