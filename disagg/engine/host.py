"""How much memory is free, and how many cores."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device | str = "cpu") -> int:
    if torch.device(device).type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    # A container's limit binds before the host's. Outside one the files are missing, or the limit reads "max".
    with suppress(OSError, ValueError):
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(free, int((_CGROUP / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free


def cores() -> int:
    count = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        return min(count, math.ceil(quota / period))
    return count
