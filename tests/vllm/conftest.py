import pytest

from tests.vllm import models
from tests.vllm.servers import Servers


@pytest.fixture(scope="session")
def open_servers(tmp_path_factory, device):
    """Gives the `Servers` of one of `MODELS`, or of the model that a function saves."""

    def opened(model):
        folder, gpu = tmp_path_factory.mktemp("vllm"), device.type == "cuda"
        saved = model(folder / "model") if callable(model) else models.save(model, folder / "model", gpu)
        return Servers(folder, saved, device.type)

    return opened


@pytest.fixture
def on_a_gpu(device):
    if device.type != "cuda":
        pytest.skip("vLLM's CPU back end lacks this")
