"""Workers and routers as the processes that an operator starts, and a plain HTTP client for them."""

import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import ExitStack, suppress
from itertools import count

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.integration.command import members, started
from tests.transceiver.rig import eventually

DISAGG = (sys.executable, "-m", "disagg")
START_SECONDS = 180


# The kernel gives out no port below 32768, so nothing takes one of these before its server has started. Each of
# pytest's parallel processes has a thousand of its own, and so has a benchmark that runs beside them.
_WORKER = os.environ.get("PYTEST_XDIST_WORKER")
_FIRST_PORT = 10000 + 1000 * (int(_WORKER.removeprefix("gw")) % 12 if _WORKER else 12)
_PORTS = itertools.cycle(random.sample(range(_FIRST_PORT, _FIRST_PORT + 1000), 1000))


def free_port(host="127.0.0.1"):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port in itertools.islice(_PORTS, 1000):
        with suppress(OSError), socket.create_server((host, port), family=family):
            return port
    raise OSError(f"no port of {host} is free")


def default_environment(**more):
    """Without the variables that hold the tests to loopback, so that the product's own defaults show."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "GLOO_"))} | more


class Http:
    def __init__(self, url, key=None):
        self.url, self.key = url, key

    def open(self, path, body=None, key=None, timeout=120):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {key or self.key}"} if key or self.key else {}
        headers["Content-Type"] = "application/json"
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            return opener.open(urllib.request.Request(self.url + path, data, headers), timeout=timeout)
        except urllib.error.HTTPError as error:
            return error

    def ask(self, path, body=None, **options):
        with self.open(path, body, **options) as response:
            return response.status, json.load(response)

    def complete(self, prompt, max_tokens=8, **more):
        """A greedy answer's one choice, or the response if it is a stream."""
        body = {"model": "m", "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 0}
        body |= {"ignore_eos": True, "return_token_ids": True, **more}
        if more.get("stream"):
            return self.open("/v1/completions", body)
        status, answer = self.ask("/v1/completions", body)
        assert status == 200, answer
        return answer["choices"][0] | {"usage": answer["usage"]}

    def status(self):
        return self.ask("/status")[1]

    def metric(self, name, **labels):
        with self.open("/metrics") as response:
            samples = [s for family in text_string_to_metric_families(response.read().decode()) for s in family.samples]
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def await_ready(self, workers, pairs=None):
        def ready():
            status = self.status()
            warm = pairs is None or sum(pair["ready"] for pair in status["pairs"]) == pairs
            return warm and sum(worker["ready"] for worker in status["workers"]) == workers

        eventually(ready, START_SECONDS, pause=0.1)

    def await_idle(self, seconds=20):
        def idle():
            up = [worker for worker in self.status()["workers"] if worker["ready"]]
            return not any(w["pool"]["live_bytes"] or w["requests"] or w["buffer"]["used_bytes"] for w in up)

        eventually(idle, seconds, pause=0.05)


def events_of(response):
    """Those of a stream, as they come."""
    for line in response:
        if line.strip() not in (b"", b"data: [DONE]"):
            yield json.loads(line.removeprefix(b"data: "))


class Service:
    def __init__(self, process, log, arguments, options):
        self.process, self.log, self.arguments, self.options = process, log, arguments, options

    def events(self, name):
        lines = [json.loads(line) for line in self.log.read_text().split("\n")[:-1] if line.startswith('{"time"')]
        return [line for line in lines if line["event"] == name]

    def await_event(self, name):
        def seen():
            assert self.process.poll() is None or self.events(name), self.log.read_text()
            return self.events(name)

        eventually(seen, START_SECONDS, pause=0.05)
        return self.events(name)[0]

    @property
    def listen(self):
        return self.arguments[self.arguments.index("--listen") + 1]

    @property
    def address(self):
        return self.await_event("worker ready")["address"]

    def http(self, key=None):
        return Http(self.await_event("router listening")["url"], key)

    def ranks(self):
        """They are the children of its fork server."""
        found = [rank for child in psutil.Process(self.process.pid).children() for rank in child.children()]
        return sorted(found, key=lambda rank: (rank.create_time(), rank.pid))

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True) if self.process.poll() is None else []

    def listening(self):
        return [c.laddr for p in members(self.process) for c in p.net_connections() if c.status == "LISTEN"]

    def signal_all(self, number):
        for process in (*self.descendants(), self.process):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def wait(self):
        status = self.process.wait(90)
        eventually(lambda: not members(self.process), pause=0.05)
        return status

    def stop(self):
        self.process.terminate()
        return self.wait()


class Cluster(ExitStack):
    def __init__(self, folder, model=None, device="cpu"):
        super().__init__()
        self.folder, self.model, self.device, self._numbers = folder, model, device, count()

    def start(self, *arguments, program=DISAGG, **options):
        log = self.folder / f"{next(self._numbers)}.log"
        with log.open("w") as file:
            process = self.enter_context(
                started(*arguments, program=program, stdout=file, stderr=subprocess.STDOUT, **options)
            )
        service = Service(process, log, arguments, options | {"program": program})
        self.callback(service.signal_all, signal.SIGKILL)
        return service

    def restart(self, service):
        return self.start(*service.arguments, **service.options)

    def worker(self, role, layout="tp=1", *flags, listen=None, **options):
        arguments = ("--role", role, "--model", self.model, "--layout", layout, "--device", self.device)
        arguments += ("--dtype", "float32")
        # Several workers share the one GPU, so none may take its default share.
        sizes = ("--pool-size", "256MiB") if self.device == "cuda" else ()
        listen = listen or f"127.0.0.1:{free_port()}"
        return self.start("worker", *arguments, *sizes, "--listen", listen, *flags, **options)

    def router(self, contexts, generations, *flags, **options):
        names = [("--context-worker", getattr(each, "listen", each)) for each in contexts]
        names += [("--generation-worker", getattr(each, "listen", each)) for each in generations]
        arguments = ("--model", self.model, "--served-model-name", "m", "--port", 0, *sum(names, ()))
        return self.start("router", *arguments, *flags, **options)
