import json

import pytest

from disagg.errors import DisaggError
from disagg.sizes import parse_rate

PLAN = ("plan", "--model", "Llama-3.1-8B", "--context", "tp=2", "--generation", "tp=1", "--tokens", 8192)


def test_the_forecast_follows_from_its_assumptions(command):
    flags = ("--gpu-memory", "81GiB", "--weights-size", "20GiB", "--link-rate", "100Gbit/s", "--max-tokens", 8193)
    forecast = json.loads(command(*PLAN, *flags, "--requests-per-second", 5, "--json")[1])["capacity"]
    # A token takes 128 KiB, so a prompt takes 1 GiB.
    assert forecast["context"] == {"pool_bytes": 49 << 30, "request_bytes": 1 << 29, "requests": 98}
    assert (forecast["generation"]["request_bytes"], forecast["generation"]["requests"]) == (2 << 30, 21)
    assert (forecast["transfer_seconds"], forecast["link_load"]) == pytest.approx((2**30 / 12.5e9, 2**30 / 2.5e9))
    assert forecast["buffer_bytes"] == 128 << 20


def test_what_cannot_work_is_said(command, refused):
    text = command(*PLAN, "--gpu-memory", "8GB", "--link-rate", "1GB/s", "--requests-per-second", 1)[1]
    assert "fits 0 requests" in text and "cannot keep up" in text and "The weights take 14.9 GiB" in text
    assert "usable number" in refused(*PLAN, "--requests-per-second", "inf")
    assert "capacity" not in command(*PLAN, "--json")[1]


def test_a_rate_is_in_bits_or_bytes_as_written():
    assert {parse_rate(each) for each in ("100Gbit", "100 Gb/s", "100Gbps", "12.5GB/s", "12500 MBytes/sec")} == {12.5e9}
    for text in ("100G", "0GB/s", "fast", "-1Gbit"):
        with pytest.raises(DisaggError, match="100Gbit/s"):
            parse_rate(text)
