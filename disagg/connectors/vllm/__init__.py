"""A KV connector for vLLM. `docs/vllm.md` says how to load it."""

import vllm

from disagg.errors import DisaggError

CHECKED = "0.32.0"
"""vLLM calls this interface experimental, and a change to its memory would give wrong tokens and no error."""

if vllm.__version__.partition("+")[0] != CHECKED:
    raise DisaggError(f"the connector has been checked with vLLM {CHECKED} only, and this is {vllm.__version__}")

from disagg.connectors.vllm.connector import DisaggConnector  # noqa: E402

__all__ = ["DisaggConnector"]
