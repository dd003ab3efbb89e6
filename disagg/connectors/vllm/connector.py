"""vLLM's interface. It builds this class once in its scheduler and once in each rank."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import vllm
from torch import Tensor
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from disagg.connectors.vllm.blocks import window_of
from disagg.connectors.vllm.identity import identity
from disagg.connectors.vllm.loads import Loads
from disagg.connectors.vllm.memory import Cache, Mappable
from disagg.connectors.vllm.offers import Offers
from disagg.connectors.vllm.orders import News, Orders
from disagg.connectors.vllm.prompts import Digests, params_of
from disagg.connectors.vllm.proof import prove
from disagg.connectors.vllm.rank import Rank
from disagg.connectors.vllm.settings import read_settings, unchecked_error
from disagg.connectors.vllm.stats import Metrics, Stats
from disagg.errors import DisaggError
from disagg.service.vllm_params import MAX_TOKENS


class DisaggConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _check_hooks()
        self._settings = read_settings(vllm_config)
        self._specs = [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups]
        self._sends = self._kv_transfer_config.is_kv_producer
        self._receives = self._kv_transfer_config.is_kv_consumer
        self._offers: Offers | None = None
        self._loads: Loads | None = None
        self._rank: Rank | None = None

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """From 0.34 on, vLLM would otherwise map its cache in pieces, which the direct route cannot export."""
        from vllm.config.kv_transfer import KVCacheAccess

        return KVCacheAccess.LEGACY_IPC

    # In the scheduler.

    @property
    def supports_divergent_local_hybrid_hits(self) -> bool:
        """The state always travels, so any KV that this server has cached is of use. A window's may have a gap."""
        return not any(map(window_of, self._specs))

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        config, secrets = self._vllm_config, self._settings.secrets
        digests = Digests(config.lora_config)
        if self._sends:
            self._offers = Offers(config, kv_cache_manager, self._specs, digests, secrets)
        if self._receives:
            self._loads = Loads(config, kv_cache_manager, self._specs, digests, secrets)

    def on_new_request(self, request: Any) -> None:
        params = params_of(request)
        if type(most := params.get(MAX_TOKENS)) is int and most > 0:
            request.max_tokens = min(request.max_tokens, most)
        if half := self._offers if params.get("do_remote_decode") else self._loads:
            half.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        if self._offers and self._offers.holds_back(request):
            return None, False
        missing = self._loads.missing(request, num_computed_tokens) if self._loads else 0
        return missing, bool(missing)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        """It names none, so vLLM clears a hybrid's new blocks. Their ends may hold a state's bytes, even NaN."""
        return ()

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._loads:
            self._loads.allocated(request, blocks.blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders = self._loads.step(scheduler_output.total_num_scheduled_tokens) if self._loads else Orders()
        if self._offers:
            self._offers.step(scheduler_output, orders)
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        """vLLM reads `finished_recving` after this call, so a commit that has come by the short cut can join it."""
        news = connector_output.kv_connector_worker_meta or News()
        if self._offers:
            self._offers.hear(news)
        if self._loads:
            reported = connector_output.finished_recving or set()
            connector_output.finished_recving = self._loads.hear(news.notices, reported) or None

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """vLLM may free the request's blocks, since an offer has references of its own."""
        half = self._offers if params_of(request).get("do_remote_decode") else self._loads
        return False, half.finished(request) if half else None

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        """`MultiConnector` calls this one if another connector takes only one cache group."""
        return self.request_finished_all_groups(request, (block_ids,))

    def has_pending_block_frees(self) -> bool:
        """Otherwise vLLM would find that a preemption has freed nothing yet, and go on to the next request."""
        return bool(self._offers and self._offers.frees_soon())

    def has_pending_push_work(self) -> bool:
        return bool(self._offers and self._offers.busy)

    # In a rank.

    def get_mem_pool_context(self) -> Mappable | None:
        on_host = self._vllm_config.device_config.device_type == "cpu"
        return Mappable() if on_host and self._sends and self._settings.route != "ucx" else None

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        if self._receives and any(map(window_of, self._specs)) and get_kv_transfer_group() is not self:
            # The other connector would store a block of which only the end has travelled.
            raise unchecked_error("a sliding window on a generation server that has another connector too")
        cache = Cache(self._vllm_config, self._kv_cache_config, kv_caches)
        prove(cache, self._vllm_config.model_config.dtype)
        settings = replace(self._settings, identity=identity(self._vllm_config, cache.layers))
        self._rank = Rank(cache, settings, self._sends, self._receives)

    def handle_preemptions(self, kv_connector_metadata: Orders) -> None:
        assert self._rank
        self._rank.before_forward(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._rank and self._rank.arrivals:
            self._rank.arrivals.load(self._get_connector_metadata())

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """A full CUDA graph skips this call. Its layers then leave with the step's end."""
        if self._rank and self._rank.departures:
            self._rank.departures.after_layer(layer_name)

    def wait_for_save(self) -> None:
        if self._rank and self._rank.departures:
            self._rank.departures.after_forward()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        assert self._rank
        return self._rank.results()

    def build_connector_worker_meta(self) -> News | None:
        return self._rank.take_news() if self._rank else None

    def get_kv_connector_stats(self) -> Stats | None:
        return self._rank.take_stats() if self._rank else None

    def shutdown(self) -> None:
        if self._rank:
            self._rank.close()
        if self._loads:
            self._loads.close()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its whole cache is here."""

    # In the engine's core, and in the API server.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """Under `MultiConnector` this is another connector's."""

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)


def _check_hooks() -> None:
    """vLLM would never call a hook that it has renamed."""
    theirs = {*dir(KVConnectorBase_V1), *dir(SupportsHMA), "kv_cache_access"}
    if gone := [name for name in vars(DisaggConnector) if not name.startswith("_") and name not in theirs]:
        raise DisaggError(f"vLLM {vllm.__version__} lacks what the connector needs: the hook {gone[0]}")


# `MultiConnector` finds the class of a connector's statistics by this name. A second registration is refused.
with suppress(ValueError):
    KVConnectorFactory.register_connector(DisaggConnector.__name__, __name__, DisaggConnector.__name__)
