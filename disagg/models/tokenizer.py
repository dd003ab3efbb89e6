"""A model's own tokenizer."""

import hashlib
import json
from pathlib import Path
from typing import Any

from disagg.errors import DisaggError

FILES = ["*.json", "*.model", "*.txt", "*.jinja"]
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def open_tokenizer(folder: Path) -> Any | None:
    if not any((folder / name).exists() for name in _VOCABULARIES):
        return None
    import transformers

    transformers.logging.set_verbosity_error()
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each kind of tokenizer raises its own.
        raise DisaggError(f"cannot load the tokenizer in {str(folder)!r} ({error}); fetch it again") from error


def vocabulary_digest(tokenizer: Any | None) -> str:
    if tokenizer is None:
        return ""
    return hashlib.sha256(json.dumps(tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()[:16]
