"""One model of a run: its folder, its servers' logs, and its lines of output."""

import json
import re
import sys
import time
from contextlib import contextmanager

from tests.integration.cluster import Cluster
from tests.vllm.workers.models import MODELS, SIZES

_BEGAN = time.monotonic()


def say(text):
    sys.stdout.write(f"[{time.monotonic() - _BEGAN:3.0f} s] {text}\n")
    sys.stdout.flush()


class Subject:
    def __init__(self, name, folder, device, logs, stack):
        """What it starts ends with `stack`."""
        self.name, self.folder, self.device, self._logs, self._stack = name, folder, device, logs, stack
        self.model, self.sizes = MODELS[device][name], SIZES[device]
        self.failed = False
        self._writer = None

    @property
    def words(self):
        config = json.loads((self.folder / "config.json").read_text())
        return config.get("text_config", config)["vocab_size"]

    def say(self, text):
        self.failed |= "FAILED" in text
        say(f"{self.name}: {text}")

    @contextmanager
    def attempt(self, what):
        """A failure in here is reported, and the run goes on."""
        try:
            yield
        except Exception as error:
            self.say(f"{what} FAILED: {type(error).__name__}: {str(error)[-400:]}")

    def cluster(self, name, kind=Cluster):
        logs = self._logs / re.sub(r"\W+", "-", f"{self.name} {name}".lower().replace("'s", ""))
        logs.mkdir(parents=True, exist_ok=True)
        return self._stack.enter_context(kind(logs, self.folder, self.device))

    def write(self):
        """In a process of its own, which leaves nothing on the GPU."""
        if not (self.folder / "config.json").exists():
            program = (sys.executable, "-m", "tests.vllm.workers.models")
            self._writer = self.cluster("writer").start(self.device, self.name, self.folder, program=program)

    def await_written(self):
        if writer := self._writer:
            self._writer, failed = None, writer.process.wait()
            self.say(f"writing FAILED\n{writer.log.read_text()[-800:]}" if failed else "the model is written")
        return (self.folder / "config.json").exists()
