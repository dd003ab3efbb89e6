"""Times our workers beside vLLM. Figures are medians, and a ratio below 1 means that ours is faster."""

import argparse
import os
import shlex
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tests.vllm.workers import cells
from tests.vllm.workers.models import MODELS
from tests.vllm.workers.subject import Subject, say

ENVIRONMENT = {"UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
ENVIRONMENT |= {"DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def parse():
    parser = argparse.ArgumentParser("python -m tests.vllm.workers", description=__doc__)
    parser.add_argument("device", choices=MODELS)
    parser.add_argument(
        "--models", nargs="+", metavar="NAME[=FOLDER]", help="A folder is written if it has no model, and is kept."
    )
    parser.add_argument("--parts", nargs="+", choices=cells.PARTS, default=cells.PARTS)
    parser.add_argument("--no-vllm", action="store_true", help="Time only our workers.")
    parser.add_argument("--rounds", type=int, default=3, help="Timed rounds. A pair has twice as many, and one more.")
    parser.add_argument("--worker-flags", type=shlex.split, default=[], help="As in --worker-flags='--no-reuse'.")
    parser.add_argument("--memory", type=float, default=76, metavar="GIB", help="What the servers may take together.")
    parser.add_argument("--seconds", type=int, default=470, help="The run ends then, whatever is left.")
    parser.add_argument("--logs", type=Path, help="Keep the servers' logs in this folder.")
    arguments = parser.parse_args()
    known = MODELS[arguments.device]
    arguments.models = dict(each.partition("=")[::2] for each in arguments.models or known)
    if unknown := arguments.models.keys() - known.keys():
        parser.error(f"there is no model {unknown.pop()!r}; use {' or '.join(known)}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def main():
    arguments = parse()
    os.environ.update(ENVIRONMENT)
    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(
            number, lambda *_: sys.exit("The time is up. Raise --seconds, or pick fewer --models or --parts.")
        )
    signal.alarm(arguments.seconds)
    with ExitStack() as stack:
        stack.callback(say, "the run has ended")
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-workers-")))
        # The threads wait for servers, so they are joined after those have been killed.
        threads = stack.enter_context(ThreadPoolExecutor(16))
        logs = (arguments.logs or scratch / "logs").resolve()
        subjects = [
            Subject(name, Path(folder or scratch / name).expanduser().resolve(), arguments.device, logs, stack)
            for name, folder in arguments.models.items()
        ]
        for subject in subjects:
            subject.write()
        with subjects[0].attempt("asking for the GPU's name"):
            say(cells.ask_gpu("name") if arguments.device == "cuda" else "CPU")
        options = arguments.parts, not arguments.no_vllm, arguments.worker_flags
        planned = [cell for subject in subjects for cell in cells.cells_of(subject, *options)]
        cells.run(planned, arguments.memory, arguments.rounds, threads)
        signal.alarm(0)
    return int(any(subject.failed for subject in subjects))


if __name__ == "__main__":
    sys.exit(main())
