import functools
import gc
import os
import tempfile

import pytest

pytest.register_assert_rewrite("tests.integration.workers", "tests.integration.routes")
os.environ.setdefault("UCX_NET_DEVICES", "lo")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# The digests of the tests' checkpoints stay out of the user's own cache.
_ASSETS = tempfile.TemporaryDirectory(prefix="disagg-assets-")
os.environ["HF_ASSETS_CACHE"] = _ASSETS.name


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", choices=["cpu", "cuda"], help="where pools and models live")
    parser.addoption("--multi-gpu", action="store_true", help="run workers under NCCL, even where ranks share a GPU")
    parser.addoption("--dtype", default="float32", choices=["float32", "bfloat16"], help="what workers compute in")


def pytest_configure(config):
    import torch

    # The reference models are tiny, and OpenMP's idle threads would spin beside the ranks.
    torch.set_num_threads(1)
    # With more ranks than cores, gloo's thread preempts the one that holds its lock, and then spins on that lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    gpus = (
        torch.cuda.device_count() if config.getoption("--multi-gpu") or config.getoption("--device") == "cuda" else None
    )
    if gpus is None:
        os.environ["TRITON_INTERPRET"] = "1"
    if gpus == 0:
        raise pytest.UsageError("the GPU tests need a GPU and a CUDA build of PyTorch; this host shows none")


def shared_gpus(config):
    """How many GPUs there are, if NCCL's tests have too few to give each of a worker's ranks its own."""
    import torch

    return torch.cuda.device_count() if config.getoption("--multi-gpu") and torch.cuda.device_count() < 4 else 0


def pytest_collection_modifyitems(config, items):
    if shared_gpus(config):
        config.hook.pytest_deselected(items=[item for item in items if not item.get_closest_marker("gpu")])
        items[:] = [item for item in items if item.get_closest_marker("gpu")]


def pytest_terminal_summary(terminalreporter, config):
    if gpus := shared_gpus(config):
        terminalreporter.write_line(
            f"This host has {gpus} GPU(s), so ranks shared them under NCCL, which took each rank for a host and used "
            "sockets. That shows correctness, not speed. It is slow, so only the tests marked `gpu` were run."
        )


def pytest_collection_finish():
    """Otherwise every full collection walks all that PyTorch and transformers have imported."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    """Triton's bindings report every object that outlives the interpreter."""
    gc.unfreeze()


@pytest.fixture(scope="session")
def device(request):
    import torch

    gpu = request.config.getoption("--device") == "cuda" or request.config.getoption("--multi-gpu")
    return torch.device("cuda", 0) if gpu else torch.device("cpu")


@pytest.fixture(params=["ucx", "direct"])
def route(request):
    return request.param


@pytest.fixture(autouse=True)
def no_swallowed_errors(caplog):
    """The transceiver's threads log what they cannot raise."""
    yield
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a family's seeded checkpoint."""
    from tests import checkpoints

    return functools.cache(lambda name: checkpoints.save(checkpoints.CONFIGS[name], tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def workers(device, request):
    from tests.integration.workers import Workers

    return Workers(device, request.config.getoption("--dtype"), request.config.getoption("--multi-gpu"))


@pytest.fixture
def cluster(tmp_path, checkpoint, device):
    from tests.integration.cluster import Cluster

    with Cluster(tmp_path, checkpoint("nemotron-moe"), device.type) as cluster:
        yield cluster
