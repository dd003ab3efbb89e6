"""A digest of every weight of a checkpoint, whichever files hold them.

Each tensor is hashed whole, with its dtype and shape. A file's hashes are remembered for as long as the file system
vouches that it is unchanged, so only the first start reads it.
"""

import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import xxhash
from huggingface_hub import constants

from disagg.errors import DisaggError
from disagg.models.checkpoint import open_file, usual_name

Hashes = dict[str, str]
"""By each tensor's stored name."""

_THREADS = min(8, len(os.sched_getaffinity(0)))
_SETTLED_SECONDS = 2
"""A file that is written again within one tick of its file system's clock keeps its times."""


class Share(NamedTuple):
    """This process is one of several that read the same files. `gather` gives each of them all their answers."""

    number: int = 0
    processes: int = 1
    gather: Callable[[Any], list[Any]] = lambda answer: [answer]


ALONE = Share()


def stamps(files: Sequence[Path]) -> list[tuple[int, int, int]]:
    """They differ once a file has been replaced or written."""
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in map(_status, files)]


def check_unchanged(files: Sequence[Path], before: Sequence[tuple[int, int, int]]) -> None:
    if stamps(files) != list(before):
        raise _changed(files)


def check_older(files: Sequence[Path], moment: float) -> None:
    """For weights that another program has loaded since that moment. A link on the way to them may be what changed."""
    links = {path for file in files for path in (file, *file.absolute().parents) if path.is_symlink()}
    if any(status.st_ctime > moment for status in (*map(_status, files), *map(Path.lstat, links))):
        raise _changed(files)


def _changed(files: Sequence[Path]) -> DisaggError:
    return DisaggError(f"the weights in {str(files[0].parent)!r} changed while they were read; start again")


def weights_digest(files: Sequence[Path], share: Share = ALONE) -> str:
    """It tells mistakes apart, and is no signature."""
    before, records = stamps(files), [_Record(path) for path in files]
    tensors = [(index, name) for index, record in enumerate(records) for name in record.names]
    with ThreadPoolExecutor(max(1, _THREADS // share.processes)) as threads:
        mine = tensors[share.number :: share.processes]
        hashed = list(threads.map(lambda tensor: (*tensor, records[tensor[0]].hash(tensor[1])), mine))
    found: list[Hashes] = [{} for _ in files]
    for index, name, value in (each for part in share.gather(hashed) for each in part):
        found[index][name] = value
    check_unchanged(files, before)
    if share.number == 0:
        for record, hashes in zip(records, found, strict=True):
            record.remember(hashes)
    table = {usual_name(name): value for hashes in found for name, value in sorted(hashes.items())}
    return xxhash.xxh3_128_hexdigest(json.dumps(table, sort_keys=True).encode())


class _Record:
    """One file, and what is remembered of it."""

    def __init__(self, path: Path) -> None:
        status = _status(path)
        # No program can set a file's ctime. One in whole seconds comes from an image or a bucket, and proves nothing.
        self._vouched = status.st_ctime_ns % 10**9 > 0 and time.time() - status.st_ctime > _SETTLED_SECONDS
        self._stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        name = xxhash.xxh3_128_hexdigest(bytes(path.resolve()))
        self._place = Path(constants.HF_ASSETS_CACHE, "disagg", "digests", f"{name}.json")
        self._file = open_file(path)
        self.names: list[str] = sorted(self._file.keys())
        self._known: Hashes = {}
        with suppress(OSError, ValueError, TypeError):
            stamp, hashes = json.loads(self._place.read_bytes())
            if self._vouched and stamp == self._stamp and sorted(hashes) == self.names:
                self._known = dict(hashes)

    def hash(self, name: str) -> str:
        if name in self._known:
            return self._known[name]
        tensor = self._file.get_tensor(name)
        state = xxhash.xxh3_128(f"{tensor.dtype}{list(tensor.shape)}".encode())
        state.update(tensor.flatten().view(torch.uint8).numpy().data)
        return state.hexdigest()

    def remember(self, hashes: Hashes) -> None:
        """Where nothing can be written, every start reads the file again."""
        if self._vouched and not self._known:
            with suppress(OSError):
                self._place.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.NamedTemporaryFile("w", dir=self._place.parent, delete=False) as file:
                    json.dump([self._stamp, hashes], file)
                os.replace(file.name, self._place)


def _status(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise DisaggError(f"cannot read {str(path)!r} ({error.strerror}); fetch the model again") from error
