"""A cell is one part for one model. Cells are timed in turn, while later ones' servers start in the memory left."""

import subprocess
import time
from dataclasses import dataclass

from tests.vllm.workers.members import Vllm, Worker
from tests.vllm.workers.pair import time_pair
from tests.vllm.workers.single import time_single
from tests.vllm.workers.subject import Subject

PARTS = ("single", "pair")
WAKING_SECONDS = 0.3


@dataclass
class Cell:
    subject: Subject
    part: str
    ours: list
    """The generation worker, and then in a pair the context worker."""
    vllms: list

    @property
    def members(self):
        return self.ours + self.vllms


def cells_of(subject, parts, with_vllm, worker_flags):
    """Both parts share our generation worker. vLLM's single server has no connector, so it serves no pair."""
    generation = Worker(subject, "generation", worker_flags)
    for part in (part for part in PARTS if part in parts):
        ours = [generation] if part == "single" else [generation, Worker(subject, "context", worker_flags)]
        sides = ["single"] if part == "single" else ["context", "generation"]
        yield Cell(subject, part, ours, [Vllm(subject, side) for side in sides if with_vllm])


def run(cells, gib, rounds, threads):
    members = list(dict.fromkeys(member for cell in cells for member in cell.members))
    for index, cell in enumerate(cells):
        later = cells[index + 1 :]
        with cell.subject.attempt(cell.part):
            _start(cell, later, members, gib, threads)
            _time(cell, members, rounds)
        for member in cell.members:
            if not any(member in each.members for each in later):
                member.stop()


def _start(cell, later, members, gib, threads):
    """Ahead of their cells, vLLM's servers go first, as they take longest."""
    for member in cell.members:
        if member.began is None:
            member.start(threads)
    for member in [member for each in later for member in each.vllms] + [m for each in later for m in each.ours]:
        fits_now = sum(each.gib for each in members if each.running) + member.gib <= gib
        if member.began is None and fits_now and _leaves_room(member, later, gib):
            member.start(threads)


def _leaves_room(member, later, gib):
    """Whether every later cell still fits beside the servers that wait for a cell after it."""
    for index, cell in enumerate(later):
        waiting = {each for after in later[index:] for each in after.members if each.running or each is member}
        if member in waiting and sum(each.gib for each in waiting | set(cell.members)) > gib:
            return False
    return True


def _time(cell, members, rounds):
    subject, (generation, *contexts) = cell.subject, cell.ours
    with subject.cluster(f"{cell.part} router") as cluster:
        service = cluster.router(contexts, [generation])
        ours_ready, vllm_ready = (all([each.ready() for each in side]) for side in (cell.ours, cell.vllms))
        router = None
        if ours_ready:
            with subject.attempt(f"{cell.part}, our router"):
                (http := service.http()).await_ready(len(cell.ours), pairs=len(contexts))
                router = http
        vllms = [each.server for each in cell.vllms if vllm_ready]
        # Nothing else may use the GPU. Our workers start quickly, and would take a pause for a hang.
        for member in members:
            member.subject.await_written()
            if isinstance(member, Worker):
                member.ready()
        others = [each for each in members if isinstance(each, Vllm) and each not in cell.vllms]
        try:
            for member in others:
                member.pause(True)
            time.sleep(WAKING_SECONDS)
            _say_memory(subject, members)
            if cell.part == "single":
                time_single(subject, router, vllms[0] if vllms else None, rounds)
            else:
                time_pair(subject, router, router and contexts[0].service, vllms, 2 * rounds + 1)
        finally:
            for member in others:
                member.pause(False)


def ask_gpu(field):
    """By nvidia-smi, so that this process takes none of the GPU's memory."""
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=20).stdout.splitlines()[0]


def _say_memory(subject, members):
    if subject.device == "cuda":
        with subject.attempt("asking for the GPU's memory"):
            planned = sum(each.gib for each in members if each.running)
            subject.say(f"the GPU holds {float(ask_gpu('memory.used')) / 1024:.1f} GiB, of {planned:.1f} planned")
