"""A KV connector for vLLM. `docs/vllm.md` says how to load it.

In vLLM's scheduler, `offers` and `loads` give `orders`. In each of its ranks, `rank` carries them out on the memory
that `layers` describes, `memory` views and `proof` checks. Its offers are `departures` and its loads are
`arrivals`, and `connectors.notices` tell the scheduler how an arrival stands.
"""

import vllm

from disagg.errors import DisaggError

try:
    from disagg.connectors.vllm.connector import DisaggConnector
except ImportError as error:
    if not (error.name or "").startswith("vllm"):
        raise
    raise DisaggError(f"vLLM {vllm.__version__} lacks what the connector needs: {error}") from error

__all__ = ["DisaggConnector"]
