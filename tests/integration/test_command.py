"""The command, end to end."""

import ipaddress
import os
import signal

import pytest
import torch
import transformers

from disagg.errors import DisaggError
from disagg.geometry import hub
from disagg.models import seeded
from tests.integration.command import disagg, lines, members, started
from tests.transceiver.rig import eventually

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYOUTS = ("--context", "tp=2", "--generation", "pp=2")


def test_the_demo_agrees_with_transformers():
    result = disagg("demo")
    assert result.returncode == 0, result.stderr
    assert "rank 1 (stage 0, tp 1)   rank 0 (stage 0, tp 0)" in result.stdout
    assert "GB/s" in result.stdout and "agrees with transformers" in result.stdout
    assert "leaked" not in result.stderr


@pytest.mark.long
def test_smollm2_gives_the_greedy_text_of_transformers():
    try:
        folder = hub.fetch(SMOL, ["*.json", "model.safetensors"])
    except DisaggError as error:
        pytest.skip(str(error))
    tokenizer, reference = transformers.AutoTokenizer.from_pretrained(folder), seeded.reference(folder)
    texts = ["The capital of France is", "<|im_start|>user\nSay “héllo”.<|im_end|>\n<|im_start|>assistant\n"]
    prompts = ("--prompt", texts[0], "--prompt-ids", "504,905", "--prompt", texts[1])
    results = lines(
        "generate", "--model", SMOL, "--context", "tp=3", "--generation", "pp=2", "--device", "cpu", *prompts
    )
    for ids, result in zip([tokenizer.encode(texts[0]), [504, 905], tokenizer.encode(texts[1])], results, strict=True):
        expected = reference.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=32)[0, len(ids) :]
        assert result["token_ids"] == expected.tolist()
        assert result["text"] == tokenizer.decode(expected, skip_special_tokens=True)
        best = seeded.logprobs(reference, ids, result["token_ids"]).max(-1).values
        assert result["logprobs"] == pytest.approx(best.tolist(), abs=1e-3)
        assert (result["cached_tokens"], result["transfer"]["route"]) == (0, "direct")
        assert (result["transfer"]["kv_bytes"], result["transfer"]["state_bytes"]) == (len(ids) * 46080, 0)


@pytest.mark.parametrize("ending", ["ctrl-c", "terminate", "kill", "kill a rank"])
def test_no_process_is_left_and_nothing_listens_beyond_loopback(checkpoint, ending):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("UCX_", "GLOO_"))}
    arguments = ("--model", checkpoint("granite"), *LAYOUTS, "--device", "cpu", "--route", "ucx", "--max-tokens", 20)
    with started("generate", *arguments, *["--prompt-ids", "5,6"] * 1000, "--json", env=environment) as process:
        assert "token_ids" in process.stdout.readline()
        listening = [c.laddr.ip for p in members(process) for c in p.net_connections() if c.status == "LISTEN"]
        assert listening and all(ipaddress.ip_address(ip).is_loopback for ip in listening)
        if ending == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        elif ending == "kill a rank":
            max(members(process), key=lambda member: member.create_time()).kill()
        else:
            getattr(process, ending)()
        _, errors = process.communicate()
    assert process.returncode and "Traceback" not in errors
    assert ending != "kill a rank" or "was killed by SIGKILL" in errors.splitlines()[-1]
    eventually(lambda: not members(process))


def test_a_rank_that_cannot_start_gives_one_line(checkpoint):
    arguments = ("--model", checkpoint("granite"), *LAYOUTS, "--device", "cpu", "--prompt-ids", "5")
    result = disagg("generate", *arguments, "--transfer-buffer-size", "8")
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr and "give it at least 64" in result.stderr.splitlines()[-1]


@pytest.mark.gpu
def test_a_gpu_pool_with_no_cuda_transport_fails_at_start(checkpoint, device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    arguments = ("--model", checkpoint("llama"), "--context", "tp=1", "--generation", "tp=1", "--prompt-ids", "5")
    result = disagg("generate", *arguments, env=os.environ | {"UCX_TLS": "tcp"})
    assert result.returncode == 1 and "add cuda_copy,cuda_ipc to UCX_TLS" in result.stderr
