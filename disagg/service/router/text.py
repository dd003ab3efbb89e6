"""Text to tokens with the model's own tokenizer and chat template, and tokens to text as they arrive."""

import re
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from tokenizers.decoders import DecodeStream

from disagg.errors import DisaggError
from disagg.geometry import hub
from disagg.geometry.config import load_config
from disagg.models.tokenizer import FILES, open_tokenizer, vocabulary_digest
from disagg.service.errors import Failure
from disagg.service.router.chat import ALIAS_LENGTH, Chat, Messages

_NO_LIMIT, _CHARACTERS_PER_TOKEN = 1 << 20, 6
_MAX_UNDECODED = 64
"""The decoder reads all its pending tokens at each step, so a run of bytes that are no text is cut here."""


class Language:
    """What the router knows of the model. It needs no weights, and without a tokenizer it takes only token ids."""

    def __init__(self, model: str) -> None:
        config = load_config(model)
        path = hub.local_path(model) or hub.fetch(model, FILES)
        self.words = config.size("vocab_size")
        self.context_length = config.size("max_position_embeddings", default=_NO_LIMIT)
        self.tokenizer: Any = open_tokenizer(path if path.is_dir() else path.parent)
        self.vocabulary = vocabulary_digest(self.tokenizer)
        self.backend: Any = getattr(self.tokenizer, "backend_tokenizer", None)
        self.special: dict[str, int] = {}
        self.token_bytes = cache(self._token_bytes)
        if self.tokenizer is None:
            return
        if not self.backend:
            raise DisaggError(f"the router needs a tokenizer.json, and {model!r} has none; convert its tokenizer")
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        self.backend.no_truncation()
        self.backend.no_padding()
        self._chat = Chat(self.tokenizer) if self.tokenizer.chat_template else None
        self._longest_token = max(ALIAS_LENGTH, *map(len, self.tokenizer.get_vocab()))
        added = self.backend.get_added_tokens_decoder()
        self.special = {token.content: id for id, token in added.items() if token.special}
        self.special_ids = set(self.special.values())
        self._byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        self.anchor: list[int] = self.backend.encode("a", add_special_tokens=False).ids
        """Some decoders drop a text's first space, so a continuation is decoded after this."""

    @property
    def end_of_turn(self) -> list[int]:
        return [] if self.tokenizer is None or self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def encode(self, text: str, limit: int) -> list[int]:
        """A raw prompt, in which a special token counts as one."""
        self._need_tokenizer("prompt")
        return self._encode(self.backend, text, limit, add_special_tokens=True)

    def stop_tokens(self, stops: Sequence[str]) -> list[int]:
        """A special token has no text in an answer, so it stops one by its id."""
        if stops and self.tokenizer is None:
            raise Failure("unsupported_parameter", "this model has no tokenizer, so it cannot stop at text", "stop")
        if any(token in stop for stop in stops if stop not in self.special for token in self.special):
            raise Failure("unsupported_parameter", "a stop string may be a special token, but not contain one", "stop")
        return [self.special[stop] for stop in stops if stop in self.special]

    def encode_chat(self, messages: Messages, limit: int) -> list[int]:
        self._need_tokenizer("messages")
        if not self._chat:
            raise Failure("invalid_request", "this model has no chat template; use /v1/completions", "messages")
        return self._chat.encode(messages, partial(self._encode, limit=limit, add_special_tokens=False))

    def _encode(self, backend: Any, text: str, limit: int, add_special_tokens: bool) -> list[int]:
        """This lets other threads run. A text is refused as soon as its beginning is over `limit` tokens."""
        length = _CHARACTERS_PER_TOKEN * limit
        while True:
            (encoding,) = backend.encode_batch_fast([text[:length]], add_special_tokens=add_special_tokens)
            if length >= len(text):
                return encoding.ids
            # The cut may have broken the last token into its bytes.
            if len(encoding) > limit + 4 * self._longest_token:
                raise Failure("too_long", f"a prompt of {len(text)} characters is over the limit of {limit} tokens")
            length *= 2

    def _token_bytes(self, id: int) -> bytes:
        """A token may hold only part of a character."""
        if self.tokenizer is None:
            return f"token_id:{id}".encode()
        text = self.backend.decode([*self.anchor, id], False).removeprefix(self.backend.decode(self.anchor, False))
        piece = self.backend.id_to_token(id) or ""
        if "\ufffd" in text and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if "\ufffd" in text and all(letter in self._byte_of for letter in piece):
            return bytes(map(self._byte_of.__getitem__, piece))
        return text.encode()

    def _need_tokenizer(self, parameter: str) -> None:
        if self.tokenizer is None:
            message = "this model has no tokenizer; send token ids to /v1/completions"
            raise Failure("invalid_request", message, parameter)


class Transcript:
    """An answer's text. It holds back part of a character, and whatever may turn out to begin a stop string."""

    def __init__(self, language: Language, stops: Sequence[str], continues: bool) -> None:
        self.stopped = False
        self.length = 0
        """Of all the text so far, held back or not."""
        self._language, self._stops, self._held = language, stops, ""
        self._undecoded: list[int] = []
        if language.backend:
            self._restart(continues)

    def add(self, id: int) -> str:
        if not self._language.backend or id in self._language.special_ids:
            return ""
        self._undecoded.append(id)
        try:
            text = self._stream.step(self._language.backend, id)
        except Exception:  # Bytes that are not UTF-8 can change what it has already decoded, and then it gives up.
            text = self._decode(self._undecoded)
            self._restart(True)
        if text is not None:
            self._undecoded.clear()
        elif len(self._undecoded) > _MAX_UNDECODED:
            return self._cut()
        return self._release(text or "")

    def finish(self) -> str:
        text = "" if self.stopped else self._release(self._decode(self._undecoded))
        return text if self.stopped else text + self._held

    def _restart(self, continues: bool) -> None:
        self._stream = DecodeStream(skip_special_tokens=True)
        for id in self._language.anchor if continues else ():
            self._stream.step(self._language.backend, id)

    def _cut(self) -> str:
        """At the earliest of the last few tokens where no character is split."""
        ids, self._undecoded = self._undecoded, []
        whole = self._decode(ids)
        at = next((at for at in (-3, -2, -1) if self._decode(ids[:at]) + self._decode(ids[at:]) == whole), len(ids))
        self._restart(True)
        return self._release(self._decode(ids[:at])) + "".join(map(self.add, ids[at:]))

    def _decode(self, ids: list[int]) -> str:
        if not ids:
            return ""
        backend, anchor = self._language.backend, self._language.anchor
        return backend.decode([*anchor, *ids]).removeprefix(backend.decode(anchor))

    def _release(self, new: str) -> str:
        self.length += len(new)
        if not self._stops:
            return new
        text = self._held + new
        if found := [(text.index(stop) + len(stop), text.index(stop)) for stop in self._stops if stop in text]:
            self.stopped = True
            return text[: min(found)[1]]
        start = next(at for at in range(len(text) + 1) if not text[at:] or self._may_begin(text[at:]))
        self._held = text[start:]
        return text[:start]

    def _may_begin(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stops)
