"""Load and faults together. One worker of each role and one router are never struck, and must stay flat."""

import http.client
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psutil
import pytest

from disagg.models import seeded
from tests.integration.cluster import Cluster, events_of, free_port
from tests.transceiver.rig import eventually

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2700)]

REQUESTS, FAULTS, CLIENTS, TOKENS, FREEZE_SECONDS = 10_000, 50, 8, 4, 7
TARGETS = [(role, part) for role in ("context", "generation") for part in ("rank", "all")] + [("router", "all")]


def footprint(service):
    processes = [psutil.Process(service.process.pid), *service.descendants()]
    rows = [(p.memory_info().rss - p.memory_info().shared, p.num_fds(), p.num_threads()) for p in processes]
    return [sum(column) for column in zip(*rows, strict=True)]


class Soak:
    def __init__(self, cluster, workers):
        self.cluster, self.outcomes, self.numbers, self.struck = cluster, Counter(), count(), Counter()
        self.allowed, self.done, self.in_flight = 0, 0, threading.Lock()
        self.prompts = [workers.prompt(20, n % 8) + workers.prompt(1 + n % 37, n) for n in range(300)]
        self.reference, self.known = workers.reference(cluster.model), {}
        small = ("--pool-size", "4MiB")
        self.steady = {role: cluster.worker(role, "tp=1", *small) for role in ("context", "generation")}
        self.victims = {"context": cluster.worker("context", "tp=2", *small)}
        self.victims["generation"] = cluster.worker("generation", "pp=2", "--route", "ucx", "--checksum", *small)
        names = [[group[role] for group in (self.steady, self.victims)] for role in ("context", "generation")]
        self.steady["router"], self.victims["router"] = (cluster.router(*names, "--port", free_port()) for _ in "ab")
        self.routers = [group["router"].http() for group in (self.steady, self.victims)]
        self.recover()

    def client(self):
        while (number := next(self.numbers)) < REQUESTS:
            eventually(lambda: number < self.allowed, 2700, pause=0.05)
            outcome = self.ask(random.Random(number))
            with self.in_flight:
                self.outcomes[outcome] += 1
                self.done += 1

    def ask(self, rng):
        index, exposed, leaves = rng.randrange(len(self.prompts)), rng.random() < 0.3, rng.random() < 0.1
        before, tokens = self.struck.copy(), []
        exposed = exposed and not before["router"] % 2

        def hit(role):
            return before[role] % 2 or before[role] != self.struck[role]

        body = {"model": "m", "prompt": self.prompts[index], "temperature": 0, "logprobs": 0, "ignore_eos": True}
        body |= {"stream": True, "max_tokens": TOKENS, "cache_salt": str(rng.randrange(4))}
        try:
            patience = rng.uniform(0.001, 0.2) if leaves else 90
            with self.routers[exposed].open("/v1/completions", body, timeout=patience) as response:
                assert response.status == 200, f"lost before its first token: {response.read()}"
                for event in events_of(response):
                    if "error" in event:
                        assert hit("generation"), event
                        return "broken off by a worker"
                    tokens.append(
                        (event["choices"][0]["token_ids"][0], event["choices"][0]["logprobs"]["token_logprobs"][0])
                    )
            assert len(tokens) == TOKENS or (exposed and hit("router"))
            return "whole" if len(tokens) == TOKENS else "cut by the router's death"
        except (OSError, http.client.HTTPException) as error:
            assert leaves or (exposed and hit("router") and "timed out" not in str(error)), error
            return "left" if leaves else "cut by the router's death"
        finally:
            self.check(index, tokens)

    def check(self, index, tokens):
        if not tokens:
            return
        ids = tuple(id for id, _ in tokens)
        if (index, ids) not in self.known:
            rows = seeded.logprobs(self.reference, self.prompts[index], ids)
            self.known[index, ids] = rows[range(len(ids)), ids].tolist(), rows.max(-1).values.tolist()
        for expected in self.known[index, ids]:
            assert [logprob for _, logprob in tokens] == pytest.approx(expected, abs=1e-3), "a wrong token"

    def strike(self, role, part, freeze):
        victim = self.victims[role]
        self.struck[role] += 1
        send = random.Random(self.done).choice(victim.ranks()).send_signal if part == "rank" else victim.signal_all
        send(signal.SIGSTOP if freeze else signal.SIGKILL)
        if freeze and part == "all":
            time.sleep(FREEZE_SECONDS)
            victim.signal_all(signal.SIGCONT)
            time.sleep(2)  # Its ranks may have lost each other.
        else:
            assert victim.wait() != 0
        self.recover()
        self.struck[role] += 1

    def recover(self):
        def whole():
            for role, victim in self.victims.items():
                if victim.process.poll() is not None:
                    self.victims[role] = self.cluster.restart(victim)
            try:
                return all(sum(pair["ready"] for pair in each.status()["pairs"]) == 4 for each in self.routers)
            except OSError:
                return False

        eventually(whole, 180, pause=0.3)


def test_no_wrong_token_no_hang_and_no_leak(tmp_path, checkpoint, workers):
    with Cluster(tmp_path, checkpoint("granite")) as cluster, ThreadPoolExecutor(CLIENTS) as pool:
        soak, started, samples = Soak(cluster, workers), time.monotonic(), []
        clients, share = [pool.submit(soak.client) for _ in range(CLIENTS)], REQUESTS // FAULTS

        def reached(number):
            for each in clients:
                if each.done():
                    each.result()
            return soak.done >= number

        try:
            for fault in range(FAULTS):
                soak.allowed += share
                eventually(lambda: reached(soak.allowed - share + CLIENTS), 300, pause=0.01)
                soak.strike(*TARGETS[fault % len(TARGETS)], freeze=fault // len(TARGETS) % 2)
                eventually(lambda: reached(soak.allowed), 300, pause=0.05)
                samples.append({role: footprint(service) for role, service in soak.steady.items()})
                print(f"{time.monotonic() - started:.0f} s, {fault + 1} faults: {dict(soak.outcomes)} {samples[-1]}")
        finally:
            soak.numbers, soak.allowed = count(REQUESTS), REQUESTS
        for each in clients:
            each.result()
        for router in soak.routers:
            router.await_idle()
        assert soak.done == REQUESTS and soak.routers[0].status()["transfers"] > REQUESTS / 2
        for role in soak.steady:
            early, late = (
                [max(s[role][i] for s in part) for i in range(3)] for part in (samples[10:20], samples[-10:])
            )
            assert late[0] < early[0] + (48 << 20) and late[1] <= early[1] + 8 and late[2] <= early[2] + 4, (
                role,
                early,
                late,
            )
