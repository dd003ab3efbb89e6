"""The benchmarks check their own bytes, so they also test transfers between processes. No time is asserted."""

import json

import pytest

from disagg.bench import pool, small, transfer
from disagg.bench.contents import Contents
from disagg.bench.workloads import METHODS, WAITS, Workload
from disagg.geometry.config import load_config
from disagg.geometry.families import describe
from disagg.geometry.kinds import Dtypes
from tests import checkpoints
from tests.caches import hybrid
from tests.integration.command import lines
from transceiver import Layout, Shard


@pytest.mark.gpu
def test_a_913_mb_state_crosses_a_64_mib_buffer_and_neither_process_grows_past_the_cap(device):
    cap, spec = 64 << 20, describe(load_config("Nemotron-H-56B"), Dtypes())
    (result,) = transfer.measure(Workload("56B", spec, Layout(), Layout(), 1), ["ucx"], device.type, 1, cap)
    assert result.bytes == 912_605_184 + 40_960
    assert result.buffer_bytes == cap and result.growth_bytes < cap // 8


@pytest.mark.gpu
def test_32_transfers_at_once_between_processes(device, route):
    workload = Workload("many", hybrid("MAD", heads=6, groups=3), Layout(2), Layout(3), 37, requests=32)
    results = transfer.measure(workload, [route], device.type, 2, 1 << 16, WAITS)
    assert [result.wait for result in results] == list(WAITS)
    assert all(result.runs == 2 and result.buffer_bytes <= 1 << 16 for result in results)


def test_small_transfers_are_timed_in_both_processes():
    result = small.measure(20)
    assert 0 < result.sender_processor_seconds < result.processor_seconds and result.bytes == 16 << 10


@pytest.mark.long
def test_both_ucx_and_nixl_are_held_to_tcp():
    (output,) = lines("bench", "transfer", "--workload", "D", "--transport", "tcp", "--concurrent", 2, "--runs", 2)
    transports = {result["method"]: result["transport"] for result in output["results"]}
    assert transports == {"copy": ""} | dict.fromkeys(METHODS[2:], "tcp")


@pytest.mark.parametrize("kind", [0, 1])
def test_the_check_notices_one_wrong_bit(device, kind):
    workload = Workload("", hybrid(), Layout(), Layout(), 20)
    contents = Contents(workload, Shard(workload.spec, Layout(), 0), 16, device, 0)
    contents.fill()
    assert contents.intact()
    contents.pool.data[contents.tables[0][kind][0] * contents.pool.paging.page_bytes] ^= 1
    assert not contents.intact()


def test_a_long_request_is_filled_and_checked_with_no_mask_of_every_token_against_every_other(device):
    workload = Workload("", hybrid("A"), Layout(), Layout(), 500_000)
    contents = Contents(workload, Shard(workload.spec, Layout(), 0), 16, device, 0)
    contents.fill()
    assert contents.intact()


def test_two_runs_against_our_own_server_find_nothing_in_its_prefix_cache(cluster):
    layouts = ("--context", "tp=1", "--generation", "tp=1", "--device", "cpu")
    service = cluster.start("serve", "--model", cluster.model, *layouts, "--port", 0)
    (http := service.http()).await_ready(2, pairs=1)
    load = ("--rate", "inf", "--requests", 4, "--tokens", "40-90", "--max-tokens", 3)
    for _ in range(2):
        (output,) = lines("bench", "serve", "--url", http.url, *load)
        (result,) = output["results"]
        assert result["tokens_per_second"] == pytest.approx(3 * result["requests_per_second"])
    assert [line["cached_tokens"] for line in service.events("request")] == [0] * 16


@pytest.mark.long
def test_every_method_runs_on_any_model_and_the_chart_is_drawn(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(checkpoints.NEMOTRON))
    layouts, chart = ("--context", "tp=2", "--generation", "pp=2"), tmp_path / "chart.png"
    (output,) = lines("bench", "transfer", "--model", tmp_path, *layouts, "--tokens", 70, "--runs", 2, "--chart", chart)
    assert [result["method"] for result in output["results"]] == list(METHODS)
    assert len({result["bytes"] for result in output["results"]}) == 1
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_one_budget_waits_only_when_full_and_hits_most_of_a_chat(monkeypatch):
    monkeypatch.setattr(pool, "_SHARES", [0.25, 0.75])
    result = pool.measure("Nano", describe(load_config("Nemotron-3-Nano"), Dtypes()), 4 << 30)
    assert result.unified.least_fill > 0.9 > result.split.least_fill
    assert result.unified.hits_ample > 0.9 and result.unified.steps < result.split.steps
