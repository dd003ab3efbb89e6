"""What the connector has not been checked with is refused by name, and a version by itself is not."""

import json
import subprocess

import pytest

from tests.vllm.servers import CPU_PYTHON, ROOT

pytestmark = pytest.mark.vllm

PROGRAM = """
import json, sys, torch, vllm
from types import SimpleNamespace as Some
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1 import kv_cache_interface as specs
from disagg.errors import DisaggError

def refusal(action):
    try:
        action()
    except DisaggError as error:
        return str(error)
    return "accepted"

vllm.__version__, results = "9.9.9", base.KVConnectorTransferResults
del base.KVConnectorTransferResults
found = {"9.9.9 lacks what the connector needs": refusal(lambda: __import__("disagg.connectors.vllm"))}
base.KVConnectorTransferResults = results
from disagg.connectors.vllm import connector, layers, settings
found["accepted"] = refusal(connector._check_hooks)
del base.KVConnectorBase_V1.handle_preemptions
found["the hook handle_preemptions"] = refusal(connector._check_hooks)

def read(extra={}, device="cuda", drafts=None, dcp=1, sleep=False):
    return refusal(lambda: settings.read_settings(Some(
        parallel_config=Some(decode_context_parallel_size=dcp, prefill_context_parallel_size=1),
        speculative_config=drafts and Some(method=drafts), device_config=Some(device_type=device),
        model_config=Some(enable_sleep_mode=sleep), kv_transfer_config=Some(kv_connector_extra_config=extra))))

found |= {"the tpu back end": read(device="tpu"), "by medusa": read(drafts="medusa"), "sleep mode": read(sleep=True)}
found |= {"context parallelism": read(dcp=2), "'route'": read({"rout": "ucx"}), "type bool": read({"checksum": "no"})}
found["cluster secret"] = read({"host": "192.0.2.1"})

def describe(kind, **more):
    spec = kind(block_size=32, num_kv_heads=1, head_size=32, dtype=torch.uint8, **more)
    return refusal(lambda: layers._attention(None, None, Some(impl=None, kv_cache_dtype="nvfp4"), spec, 1))

found["ChunkedLocalAttentionSpec"] = describe(specs.ChunkedLocalAttentionSpec, attention_chunk_size=64)
found["a KV cache in nvfp4"] = describe(specs.FullAttentionSpec, kv_quant_mode=specs.KVQuantMode.NVFP4)
print(json.dumps(found))
"""


def test_each_refusal_names_its_cause():
    result = subprocess.run([CPU_PYTHON, "-c", PROGRAM], capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert len(found) == 12 and all(words in refusal for words, refusal in found.items()), found
