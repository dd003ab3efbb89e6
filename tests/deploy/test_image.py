import json
import re
import shutil

import pytest

from tests.deploy.containers import DEPLOY, USER, run

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(1800)]


def inside(image, *command, flags=()):
    return image.buildah("run", "--isolation=chroot", *flags, image.name, "--", *command)


def test_the_image_generates_as_its_own_user(image, checkpoint, workers, tmp_path):
    folder = shutil.copytree(checkpoint("nemotron-moe"), tmp_path / "model")
    run("chmod", "-R", "a+rX", folder)
    layouts = ("--context", "tp=2", "--generation", "pp=2", "--route", "ucx")
    command = ("disagg", "generate", "--model", "/models", *layouts, "--prompt-ids", "5,6,7", "--json")
    result = json.loads(inside(image, *command, flags=[f"--volume={folder}:/models:ro"]))
    workers.verify(folder, [5, 6, 7], result | {"logprobs": {"token_logprobs": result["logprobs"]}})
    assert inside(image, "id", "-u").strip() == str(USER) and result["transfer"]["state_bytes"] > 0


def test_it_has_no_compiler_and_every_package_is_pinned(image):
    assert not [name for name in ("cc", "gcc", "clang", "as") if (image.files / "usr/bin" / name).exists()]
    installed = inside(image, "pip", "freeze", "--exclude", "disagg").lower().replace("_", "-").replace("+cpu", "")
    assert set(installed.split()) <= set((DEPLOY / "constraints.txt").read_text().split())


@pytest.mark.parametrize("variant", ["cpu", "cuda", "vllm", "vllm-cuda"])
def test_only_the_variant_of_vllm_on_the_cpu_turns_compilation_off(tmp_path, variant):
    """It builds the stages without their files, since the CUDA variants take many gigabytes."""
    steps = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")
    (tmp_path / "Dockerfile").write_text(re.sub(r"(?m)^(RUN|COPY) .*", "LABEL step=skipped", steps))
    buildah = ("buildah", "--root", tmp_path / "root", "--runroot", tmp_path / "run", "--storage-driver", "vfs")
    arguments = ("--build-arg=BASE=scratch", f"--build-arg=VARIANT={variant}")
    run(*buildah, "build", "--isolation=chroot", "--pull=never", *arguments, "-t", "empty", tmp_path)
    config = json.loads(run(*buildah, "inspect", "empty"))["OCIv1"]["config"]
    environment = dict(each.split("=", 1) for each in config["Env"])
    assert ("TORCHDYNAMO_DISABLE" in environment) == ("VLLM_CPU_OMP_THREADS_BIND" in environment) == (variant == "vllm")
    assert ("VLLM_NO_USAGE_STATS" in environment) == variant.startswith("vllm")
    assert (environment.get("HOME") == "/tmp") == (variant == "vllm-cuda")
