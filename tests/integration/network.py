"""Hosts as network namespaces on a bridge of their own. Nothing in them can reach any other network."""

import ctypes
import os
import shutil
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

import pytest


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Host:
    def __init__(self, name, number):
        self.name, self.ip, self.ipv6 = name, f"10.77.0.{number}", f"fd77::{number}"
        self.prefix = ("ip", "netns", "exec", name)

    def run(self, *command, **options):
        return subprocess.run([*self.prefix, *map(str, command)], capture_output=True, text=True, **options)

    def limit(self, bytes_per_second):
        """Of what it sends."""
        rate = ("rate", f"{8 * bytes_per_second}bit", "burst", "128kb", "latency", "200ms")
        self.run("tc", "qdisc", "replace", "dev", "eth0", "root", "tbf", *rate, check=True)

    def sent_bytes(self):
        return int(self.run("cat", "/sys/class/net/eth0/statistics/tx_bytes", check=True).stdout)

    @contextmanager
    def entered(self):
        """This thread, and those that it starts, open their sockets there."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as away:
            assert ctypes.CDLL(None).setns(away.fileno(), 0) == 0
            try:
                yield
            finally:
                assert ctypes.CDLL(None).setns(home.fileno(), 0) == 0


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self._name, self._hosts = f"disagg-{uuid.uuid4().hex[:8]}", 0
        if os.geteuid() or not shutil.which("ip"):
            pytest.skip("network namespaces need root and iproute2")
        try:
            self._add(self._name)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make a network namespace: {error.stderr.decode()}")
        _ip("-n", self._name, "link", "add", "bridge0", "up", "type", "bridge")

    def host(self):
        self._hosts += 1
        host, port = Host(f"{self._name}-{self._hosts}", self._hosts), f"port{self._hosts}"
        self._add(host.name)
        _ip("-n", self._name, "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", host.name)
        _ip("-n", self._name, "link", "set", port, "master", "bridge0", "up")
        _ip("-n", host.name, "address", "add", f"{host.ip}/24", "dev", "eth0")
        _ip("-n", host.name, "address", "add", f"{host.ipv6}/64", "dev", "eth0", "nodad")
        for device in ("lo", "eth0"):
            _ip("-n", host.name, "link", "set", device, "up")
        return host

    def _add(self, name):
        _ip("netns", "add", name)
        self.callback(_ip, "netns", "delete", name)
