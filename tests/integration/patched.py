"""Ranks with one part replaced, so that a test can reach what seeded models and a CPU otherwise do not."""

import json
import os
import threading
import time
from functools import partial

import torch

from disagg.engine import generation, graphs, rank
from disagg.engine.executor import GenerationExecutor
from disagg.engine.runner import Runner
from disagg.models.decoder import Decoder
from disagg.models.parallel import Parallel
from tests.transceiver.rigged import Rigged
from transceiver import Receiver
from transceiver.control.messages import Offer, Verdict
from transceiver.routes.staged.messages import Vouch


def run(pipe, model, options, seat):
    """Drafts come from a request's label, `guess 5,6,7`, and a row's scratch states are NaN before its step.

    A seeded model seldom repeats itself, so real drafts would seldom be accepted. On the CPU, steps go through the
    padding and the fixed buffers of the graphs, with only the capture left out.
    """
    begin, forward = generation.GenerationScheduler._begin, GenerationExecutor._run

    def begin_with_oracle(scheduler, request, first):
        answer = begin(scheduler, request, first)
        if " " in request.key:
            guesses = [*map(int, request.key.split()[1].split(",")), *[0] * 32]
            answer.text.draft = lambda count: guesses[answer.tokens :][:count]
        return answer

    def run_on_poison(executor, step):
        pool = executor._store.pool
        for row in (row for row in step.rows if row.scratch is not None):
            for pages in (pages for tables in executor._scratch[row.scratch] for pages in tables):
                pool.data.view(pool.capacity, -1)[torch.from_numpy(pages).long()] = 0xFF
        return forward(executor, step)

    generation.GenerationScheduler._begin, GenerationExecutor._run = begin_with_oracle, run_on_poison
    if seat.device.type == "cpu":
        graphs.can_capture = lambda device, parallel: True
        graphs.Graphs._capture = lambda graphs, run: run
    rank.run(pipe, model, options, seat)


def slowed(target):
    """The same ranks, where a step that has a request with `slow` in its label takes 20 ms longer.

    A tiny model's answer may otherwise end before the next one joins it.
    """
    return partial(_run_slowed, target)


def _run_slowed(target, pipe, model, options, seat):
    forward = GenerationExecutor._run

    def slowly(executor, step):
        time.sleep(0.02 * any("slow" in row.key for row in step.rows))
        return forward(executor, step)

    GenerationExecutor._run = slowly
    target(pipe, model, options, seat)


def run_without_waiting_or_compiling(pipe, model, options, seat):
    """The rank fails if launching a step waits for the GPU, or compiles a kernel."""
    import triton

    launch, compiled = Runner.run, []

    def checked(*arguments):
        compiled.clear()
        torch.cuda.set_sync_debug_mode("error")
        outcome = launch(*arguments)
        torch.cuda.set_sync_debug_mode("default")
        assert not compiled, compiled
        return outcome

    def note(fn, **_):
        if not fn.module.startswith("transceiver"):
            compiled.append(fn.name)

    triton.knobs.runtime.jit_post_compile_hook, Runner.run = note, checked
    rank.run(pipe, model, options, seat)


def run_traced(folder, pipe, model, options, seat):
    """Each rank writes when its own layers ran for each step. They take 50 ms longer, as a real model's would."""
    layers = Decoder.__call__

    def traced(*arguments):
        started = time.monotonic()
        hidden = layers(*arguments)
        time.sleep(0.05)
        if hidden.is_cuda:
            torch.cuda.current_stream().synchronize()
        with open(folder / f"{seat.role}-{seat.shard.rank}", "a") as trace:
            print(json.dumps([started, time.monotonic()]), file=trace)
        return hidden

    Decoder.__call__ = traced
    rank.run(pipe, model, options, seat)


def run_with_log(path, pipe, model, options, seat):
    """Standard error goes to that file, and NCCL has much to say."""
    os.environ["NCCL_DEBUG"] = "INFO"
    os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    rank.run(pipe, model, options, seat)


def give_receiver(parts):
    rank.Receiver = partial(Receiver, parts=parts)


def run_with_a_late_verdict(pipe, model, options, seat):
    """Every rank but the first hears of each commit 0.5 s after rank 0 has made it."""

    def hear(message):
        if not isinstance(message, Verdict):
            return message
        threading.Timer(0.5, parts.real_loop.serial, [parts.deliver, message]).start()

    parts = Rigged()
    parts.hear = hear
    give_receiver(parts)
    rank.run(pipe, model, options, seat)


def run_with_a_hung_collective(pipe, model, options, seat):
    """Rank 1 never joins the warm-up's first sum."""
    if seat.shard.rank:
        Parallel.sum = lambda *_: time.sleep(999)
    rank.run(pipe, model, options, seat)


def run_with_faults(pipe, model, options, seat):
    """A request's label says what befalls it on generation rank 1: `damage` to its bytes, or a step that `hang`s."""
    forward, parts, damaged = GenerationExecutor._run, Rigged(), set()

    def hear(message):
        if isinstance(message, Offer) and message.key.endswith("damage"):
            damaged.add(message.id)
        if isinstance(message, Vouch) and message.id in damaged:
            message.checksum ^= 1
        return message

    def hung(executor, step):
        time.sleep(999 * step.rows[0].key.endswith("hang"))
        return forward(executor, step)

    if seat.shard.rank:
        parts.hear, GenerationExecutor._run = hear, hung
        give_receiver(parts)
    rank.run(pipe, model, options, seat)
