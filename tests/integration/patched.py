"""Ranks with one part replaced, so that a test can reach what seeded models and a CPU otherwise do not."""

import time

import torch

from disagg.engine import generation, rank, runner
from disagg.engine.executor import GenerationExecutor
from disagg.models.layers import experts
from disagg.models.parallel import Parallel
from disagg.pool.batch import Batch
from transceiver.routes.unpacker import Unpacker


def run(pipe, model, options, seat):
    """Drafts come from a request's label, `guess 5,6,7`, and scratch states are NaN before each step.

    A seeded model seldom repeats itself, so real drafts would seldom be accepted. On the CPU, decode goes through the
    padding and the fixed buffers of the graphs, with only the capture left out.
    """
    take_over, forward = generation.GenerationScheduler._take_over, GenerationExecutor._run

    def take_over_with_oracle(scheduler, request, transfer):
        take_over(scheduler, request, transfer)
        if (answer := scheduler._answers.get(request.key)) and " " in request.key:
            guesses = [*map(int, request.key.split()[1].split(",")), *[0] * 32]
            answer.text.draft = lambda count: guesses[answer.tokens :][:count]

    def run_on_poison(executor, step):
        pool = executor._store.pool
        for pages in (pages for row in executor._scratch for tables in row for pages in tables):
            pool.data.view(pool.capacity, -1)[torch.from_numpy(pages).long()] = 0xFF
        return forward(executor, step)

    generation.GenerationScheduler._take_over, GenerationExecutor._run = take_over_with_oracle, run_on_poison
    if seat.device.type == "cpu":
        runner.graphs_work = lambda device, tp: tp == 1
        runner.Graphs._capture = lambda graphs, run: run
        experts._decoding_on_gpu = lambda x: seat.role == "generation"
    rank.run(pipe, model, options, seat)


def run_without_waiting(pipe, model, options, seat):
    """Preparing a step is profiled, and the rank fails if the profile shows a wait for the GPU."""

    def profiled(function, skip=lambda *_: False):
        def call(*arguments):
            if skip(*arguments):
                return function(*arguments)
            kinds = torch.profiler.ProfilerActivity
            profile = torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA])
            with profile, torch.profiler.record_function("prepare"):
                result = function(*arguments)
            span = next(e.time_range for e in profile.events() if e.name == "prepare" and e.device_type.name == "CPU")
            calls = {e.name for e in profile.events() if span.start <= e.time_range.start <= span.end}
            assert "cudaMemcpyAsync" in calls and not any("Synchronize" in name for name in calls), calls
            return result

        return call

    seen = set()

    def first_of_its_shape(graphs, rows, cuts):
        new = (len(rows), len(cuts)) not in seen
        seen.add((len(rows), len(cuts)))
        return new

    runner.Graphs.prepare = profiled(runner.Graphs.prepare, first_of_its_shape)
    Batch.of = profiled(Batch.of)
    rank.run(pipe, model, options, seat)


def run_with_a_hung_collective(pipe, model, options, seat):
    """Rank 1 never joins the warm-up's first sum."""
    if seat.shard.rank:
        Parallel.sum = lambda *_: time.sleep(999)
    rank.run(pipe, model, options, seat)


def run_with_faults(pipe, model, options, seat):
    """A request's label says what befalls it on generation rank 1: `damage` to a chunk, or a step that `hang`s."""
    unpack, forward = Unpacker._unpack, GenerationExecutor._run

    def damaged(unpacker, flow, span, checksum, *rest):
        unpack(unpacker, flow, span, checksum ^ flow.landing.key.endswith("damage"), *rest)

    def hung(executor, step):
        time.sleep(999 * step.rows[0].key.endswith("hang"))
        return forward(executor, step)

    if seat.shard.rank:
        Unpacker._unpack, GenerationExecutor._run = damaged, hung
    rank.run(pipe, model, options, seat)
