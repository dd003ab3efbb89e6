"""What `doctor` and `plan` say, beside what this host and a real worker do."""

import pytest
import torch

from tests.integration.command import lines

pytestmark = pytest.mark.gpu


def test_doctor_is_right_about_this_host(device):
    findings = {each["check"]: each for each in lines("doctor")[0]["findings"]}
    gpu = torch.cuda.is_available()
    assert (torch.cuda.get_device_name() if gpu else "none") in findings["GPUs"]["detail"]
    for route in ("direct route", "ucx route"):
        assert findings[route]["state"] == "ok" and ("cuda_ipc" if gpu else "shm") in findings[route]["detail"]


@pytest.mark.long
def test_a_worker_admits_as_many_requests_as_the_plan_says(workers, checkpoint):
    folder, pool = checkpoint("nemotron-moe"), 1 << 20
    layouts = ("--context", "tp=1", "--generation", "pp=2", "--dtype", "float32")
    (plan,) = lines("plan", "--model", folder, *layouts, "--tokens", 200, "--max-tokens", 100, "--pool-size", pool)
    fit = plan["capacity"]["generation"]["requests"]
    with workers.start(folder, "tp=1", "pp=2", pool_bytes=pool, max_batch_size=fit + 2) as pair:
        answers = [pair.submit(workers.prompt(200, seed), 100, ignore_eos=True) for seed in range(fit + 2)]
        most = 0
        while any(len(answer.tokens) < 100 for answer in answers):
            pair.poll()
            most = max(most, sum(0 < len(answer.tokens) < 100 for answer in answers))
        assert 2 < fit == most
