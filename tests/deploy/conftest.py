import functools
import shutil
import signal

import pytest
import torch
import transformers

from disagg.geometry import hub
from disagg.models import seeded
from disagg.models.tokenizer import FILES
from tests.deploy.containers import USER, Image, run, volume
from tests.integration.cluster import Cluster
from tests.integration.network import Network

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """Gives the image of a variant, which it builds on first use."""
    store = tmp_path_factory.mktemp("images")
    yield functools.cache(lambda variant: Image(store / variant, variant))
    shutil.rmtree(store)


@pytest.fixture(scope="session")
def image(images):
    return images("cpu")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A models volume whose cache holds SmolLM2 already, since the tests' networks lead nowhere."""
    repository = hub.fetch(SMOL, [*FILES, "model*.safetensors"]).parents[1]
    folder = volume(tmp_path_factory.mktemp("volumes") / "models")
    shutil.copytree(repository, folder / "hub" / repository.name, ignore=shutil.ignore_patterns("blobs"))
    run("chown", "-R", f"{USER}:{USER}", folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def check_answer():
    """A router of SmolLM2 must transfer the cache, and give what `transformers` gives."""
    folder, messages = hub.fetch(SMOL, [*FILES, "model*.safetensors"]), [{"role": "user", "content": "Name a fruit."}]
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(folder), seeded.reference(folder)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = reference.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=8)[0, len(ids) :].tolist()

    def check(http):
        http.await_ready(2, pairs=1)
        body = {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 8, "logprobs": True}
        (choice,) = http.ask("/v1/chat/completions", body)[1]["choices"]
        assert choice["message"]["content"] == tokenizer.decode(expected, skip_special_tokens=True)
        best = seeded.logprobs(reference, ids, expected).max(-1).values.tolist()
        assert [token["logprob"] for token in choice["logprobs"]["content"]] == pytest.approx(best, abs=1e-3)
        assert http.status()["transfers"] == 1 and http.open("/status", key="wrong").status == 401
        return http.status()["pairs"][0]

    return check


class Site(Cluster):
    """Containers, each on a host of its own, and the names that they know each other by."""

    def __init__(self, folder, images):
        super().__init__(folder)
        self.images, self.network, self.hosts = images, self.enter_context(Network()), folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n")

    def name(self, host, name):
        with self.hosts.open("a") as file:
            file.write(f"{host.ip} {name}\n")

    def command(self, container):
        return self.images(container.variant).command(container, self.hosts)

    def launch(self, host, container):
        return self.start(program=(*host.prefix, *self.command(container)))

    def terminate(self, service):
        """As an engine does, by a signal to the container's first process."""
        service.descendants()[0].send_signal(signal.SIGTERM)
        return service.wait()


@pytest.fixture
def site(tmp_path, images):
    with Site(tmp_path, images) as site:
        yield site
