"""A chat's tokens. Only its template may write a special token: one that a message spells is tokenised as text.

The template sees a stand-in for the first character of each such spelling. The special tokens that remain in its output
are then its own, and get aliases that no client can know. A copy of the tokenizer takes only those aliases for special.
"""

import json
import re
import secrets
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import filterfalse, islice
from typing import Any, NamedTuple, Self

from tokenizers import AddedToken, Tokenizer

from disagg.service.errors import Failure

Messages = list[dict[str, str]]
Encode = Callable[[Tokenizer, str], list[int]]

ALIAS_LENGTH = 40
_PRIVATE_USE = range(0xF0000, 0x10FFFE)
_WORDS = "some words of the user"


class Chat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend_tokenizer
        added, turn_tokens = self._backend.get_added_tokens_decoder(), self._turn_tokens()
        special = {id: token for id, token in added.items() if token.special or id in turn_tokens}
        self._spellings = {id: token.content for id, token in special.items()}
        self._pattern = _any_of(self._spellings.values())
        self._initials = sorted({spelling[0] for spelling in self._spellings.values()})
        # Digits pass through every normaliser unchanged.
        self._aliases = {text: f"{secrets.randbits(128):0{ALIAS_LENGTH}}" for text in self._spellings.values()}
        self._as_text = _with_special(self._backend, special.keys())
        self._as_text.encode_special_tokens = True
        self._as_text.add_tokens([_renamed(token, self._aliases[token.content]) for token in special.values()])
        self._real_ids = {self._as_text.token_to_id(self._aliases[text]): id for id, text in self._spellings.items()}
        sources = tokenizer.special_tokens_map | {"chat_template": tokenizer.get_chat_template()}
        self._aliased_sources = {name: self._aliased(self._pattern, text) for name, text in sources.items()}
        named = {token for text in sources.values() for token in self._pattern.findall(text)}
        self._named = {self._aliases[token]: token for token in named}
        """The special tokens that the template names whole, by alias."""

    def encode(self, messages: Messages, encode: Encode) -> list[int]:
        """`encode` applies a tokenizer to a text, and may refuse one that is too long."""
        text = self._render(messages)
        ids = encode(self._backend, text)
        disguise = _Disguise.unused_in([text, *(value for each in messages for value in each.values())], self._initials)
        # No token that remains in this text can have a part of a message in it.
        disarmed = self._render(_change(messages, disguise.disarm))
        # The disguise may change what the template decides, so the tokens that it names are also counted without it.
        allowed = self._named_tokens(messages)
        allowed |= Counter(self._pattern.findall(disarmed))
        template_tokens = _any_of(allowed)
        hidden = _change(messages, partial(disguise.hide, template_tokens))
        if hidden == messages and Counter(self._spellings[id] for id in ids if id in self._spellings) <= allowed:
            return ids
        # The template gets the messages as they are wherever it can, since it may look for tags in them.
        text = self._render(hidden)
        if not Counter(template_tokens.findall(text)) <= allowed:
            text = disarmed
        return self._real(encode(self._as_text, disguise.remove(self._aliased(template_tokens, text))))

    def _turn_tokens(self) -> set[int]:
        """The tokens on each side of a user's words. Some tokenizers, such as DeepSeek's, do not call them special."""
        try:
            before, _, after = self._render([{"role": "user", "content": _WORDS}]).partition(_WORDS)
        except Failure:
            return set()
        sides = [self._backend.encode(side.strip(), add_special_tokens=False).ids for side in (before, after)]
        return {*sides[0][-1:], *sides[1][:1]}

    def _named_tokens(self, messages: Messages) -> Counter[str]:
        """How often the template writes each of the tokens that it names whole."""
        text = self._render(messages, **self._aliased_sources)
        return Counter({token: count for alias, token in self._named.items() if (count := text.count(alias))})

    def _aliased(self, tokens: re.Pattern[str], text: str) -> str:
        return tokens.sub(lambda match: self._aliases[match[0]], text)

    def _render(self, messages: Messages, **sources: str) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **sources)
        except Exception as error:  # A template may raise anything.
            raise Failure("invalid_request", f"the model's chat template refuses this: {error}", "messages") from error

    def _real(self, ids: list[int]) -> list[int]:
        """Some vocabularies have a special token as an ordinary piece too, and would build it from the text."""
        for id in (self._spellings.keys() & set(ids)) - {self._tokenizer.unk_token_id}:
            reason = f"this model's tokenizer cannot write {self._spellings[id]!r} as text; leave it out"
            raise Failure("invalid_request", reason, "messages")
        return [self._real_ids.get(id, id) for id in ids]


class _Disguise(NamedTuple):
    """Characters that a chat does not use: a fence, and a stand-in for each special token's first character."""

    fence: str
    stand_ins: dict[str, str]

    @classmethod
    def unused_in(cls, texts: list[str], initials: list[str]) -> Self:
        used = set().union(*(text for text in texts if not text.isascii()))
        unused = list(islice(filterfalse(used.__contains__, map(chr, _PRIVATE_USE)), 1 + len(initials)))
        if len(unused) <= len(initials):
            reason = "the messages use every private-use character; leave some out"
            raise Failure("invalid_request", reason, "messages")
        return cls(unused[0], dict(zip(initials, unused[1:], strict=True)))

    def hide(self, tokens: re.Pattern[str], text: str) -> str:
        """With none of these tokens spelled."""
        return re.sub(f"(?s)(?={tokens.pattern}).", lambda match: self.stand_ins[match[0]], text)

    def disarm(self, text: str) -> str:
        """With nothing that could begin a token, and fenced so that it cannot complete one that the template begins.

        The fences stand inside the white space that a template may trim.
        """
        text = _swap(text, self.stand_ins)
        words = text.strip()
        return text.replace(words, f"{self.fence}{words}{self.fence}", 1) if words else text

    def remove(self, text: str) -> str:
        return _swap(text, {self.fence: ""} | {stand_in: real for real, stand_in in self.stand_ins.items()})


def _with_special(tokenizer: Tokenizer, ids: Collection[int]) -> Tokenizer:
    """A copy in which these added tokens are the special ones."""
    state = json.loads(tokenizer.to_str())
    for token in state["added_tokens"]:
        token["special"] = token["id"] in ids
    return Tokenizer.from_str(json.dumps(state))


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
