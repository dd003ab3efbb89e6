"""Who may talk to a rank, and where it listens."""

import dataclasses
import functools

import psutil
import pytest
import zmq

from tests.transceiver.rig import Rig, eventually
from transceiver.control import messages, secret
from transceiver.control.address import Address
from transceiver.errors import Incompatible, SetupError
from transceiver.layouts.layout import Layout
from transceiver.parts import CODEC
from transceiver.receiving.receiver import Receiver

named = functools.cache(lambda letter: secret.Secret(letter * 20))


def secrets(letters):
    return tuple(map(named, letters))


@pytest.mark.parametrize(("ours", "theirs"), [("a", "a"), ("ab", "b"), ("b", "ab"), ("ab", "bc")])
def test_ranks_with_a_secret_in_common_transfer(route, ours, theirs):
    with Rig(route, secrets=secrets(ours), receiving={"secrets": secrets(theirs)}) as rig:
        rig.check_alone(rig.start())


@pytest.mark.parametrize(("ours", "theirs"), [("a", "b"), ("a", ""), ("", "a")])
def test_ranks_with_none_in_common_are_told_so(ours, theirs):
    options = {"secrets": secrets(ours), "receiving": {"secrets": secrets(theirs)}}
    with Rig("auto", **options) as rig, pytest.raises(Incompatible, match="shares no secret"):
        rig.receivers[0].connect(rig.address)


@pytest.mark.parametrize(("letter", "welcome"), [(None, False), ("b", False), ("a", True)])
def test_a_caller_that_knows_the_address_still_needs_the_secret(letter, welcome):
    with Rig("auto", secrets=secrets("a")) as rig, zmq.Context() as context, context.socket(zmq.DEALER) as caller:
        sender, address, caller.linger = rig.senders[0], Address.parse(rig.address), 0
        if letter:
            caller.curve_publickey, caller.curve_secretkey = named(letter).client_keys()
            caller.curve_serverkey = secret.shared(address, secrets("a"))[1]
        caller.connect(f"tcp://{address.endpoint}")
        caller.send(CODEC.encode(messages.Hello(sender.shard.spec, {}, Layout(), 0, b"")))
        assert bool(caller.poll(20_000 if welcome else 500)) == bool(sender.counters.peers) == welcome
        if letter == "b":
            eventually(lambda: sender.counters.rejected_messages)


def test_nothing_beyond_loopback_is_opened_or_dialled_without_a_secret():
    with Rig("direct", source="tp=1", destination="tp=1") as rig:
        with pytest.raises(SetupError, match="needs a secret"):
            rig.worker(Receiver, "tp=1", dataclasses.replace(rig.settings, host="0.0.0.0"))
        with pytest.raises(Incompatible, match="not on loopback"):
            secret.shared(Address("192.0.2.1", 9), ())


def test_an_address_without_its_key_is_refused_for_just_that():
    with Rig("auto", secrets=secrets("a")) as rig, pytest.raises(Incompatible, match="give the rank's whole `address`"):
        rig.receivers[0].connect(Address.parse(rig.address).endpoint)


def test_ipv6_and_a_range_of_ports(route, monkeypatch):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    before, ports = listening(), range(23300, 23320)
    monkeypatch.setenv("UCX_TLS", "tcp")
    with Rig(route, host="::1", ports=ports, secrets=secrets("a")) as rig:
        request = rig.start()
        rig.check(request)
        assert {flow.transport for flow in request.incoming[0].receipt.flows} == {"tcp" if route == "ucx" else "shm"}
        assert len(opened := listening() - before) == (8 if route == "ucx" else 4)
        assert all(ip == "::1" and port in ports for ip, port in opened)


def test_a_required_transport_is_checked_at_start_and_on_each_link(monkeypatch):
    with Rig("ucx", source="tp=1", destination="tp=1", transport="shm") as rig:
        rig.check(rig.start())
        monkeypatch.setenv("UCX_TLS", "tcp")
        with pytest.raises(SetupError, match=r"shm is required, and UCX has only tcp here; .* UCX_TLS"):
            rig.worker(Receiver, "tp=1", rig.settings)
        _, (slow,) = rig.worker(Receiver, "tp=1", dataclasses.replace(rig.settings, transport=None))
        with pytest.raises(Incompatible, match="uses tcp, and shm is required"):
            slow.connect(rig.address)


@pytest.mark.parametrize(
    "text", ["", "9000", "host", "::1:9", "[x]:9", "[:::]:9", "h:65536", "h:9/Z", "a b:9", "h:9;h:8"]
)
def test_an_unreadable_address_is_refused(text):
    with pytest.raises(SetupError, match="cannot read the address"):
        Address.parse(text)
