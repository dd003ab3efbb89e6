"""Finds a model's files, on disk or on Hugging Face."""

import os
import sys
from pathlib import Path

from disagg.errors import DisaggError


def local_path(model: str) -> Path | None:
    """None for a name that is not on disk and could be an id."""
    path = os.path.expanduser(model)
    if os.path.exists(path):
        return Path(path)
    if model.startswith(("/", ".", "~")) or model.endswith(("/", ".json")) or model.count("/") > 1:
        raise DisaggError(f"there is no file or folder {model!r}; check the path")
    return None


def fetch(model: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # The hub's errors, and its HTTP client's, share no base class.
        cause = next(iter(str(error).splitlines()), type(error).__name__)
        raise DisaggError(
            f"{model!r} is not a folder, and Hugging Face did not give it ({cause}); check the name and HF_TOKEN"
        ) from error


def cached(model: str, revision: str | None) -> Path:
    """The folder of a model that another program has fetched."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, "config.json", revision=revision, local_files_only=True)).parent
