"""vLLM's interface. It builds this class once in its scheduler and once in each rank."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from disagg.connectors.vllm.identity import identity
from disagg.connectors.vllm.memory import Mappable
from disagg.connectors.vllm.rank import Rank
from disagg.connectors.vllm.scheduler import Orders, Scheduling
from disagg.connectors.vllm.settings import read_settings
from disagg.connectors.vllm.stats import Metrics, Stats


@dataclass
class Listening(KVConnectorHandshakeMetadata):
    address: str


class DisaggConnector(KVConnectorBase_V1, SupportsHMA):
    _cache_hit_source = CacheHitSource.P2P
    supports_divergent_local_hybrid_hits = True
    """The state always travels, so any KV that this server has cached is of use."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings, self._groups = read_settings(vllm_config), list(kv_cache_config.kv_cache_groups)
        self._scheduling = Scheduling(self._settings, self._groups, self._kv_transfer_config.is_kv_consumer)
        self._rank: Rank | None = None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Listening]) -> None:
        self._scheduling.sender = metadata[0, 0].address

    def on_new_request(self, request: Any) -> None:
        self._scheduling.add(request)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        missing = self._scheduling.missing(request, num_computed_tokens)
        return missing, missing > 0

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(range(len(self._groups)))

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduling.allocated(request, blocks.get_block_ids(), num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduling.take_orders(idle=not scheduler_output.total_num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        if stats := connector_output.kv_connector_stats:
            for request, _, flows in stats.data["transfers"]:
                self._scheduling.loaded(request, flows)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return self._scheduling.finished(request, block_ids)

    # In a rank.

    def get_mem_pool_context(self) -> Mappable | None:
        return Mappable() if self._kv_transfer_config.is_kv_producer and self._settings.route != "ucx" else None

    def register_kv_caches(self, kv_caches: dict[str, Tensor]) -> None:
        settings = replace(self._settings, identity=identity(self._vllm_config))
        self._rank = Rank(self._vllm_config, self._groups, settings, kv_caches)

    def get_handshake_metadata(self) -> Listening:
        return Listening(self._rank.sender.address if self._rank and self._rank.sender else "")

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        assert self._rank
        self._rank.carry_out(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        assert self._rank
        return self._rank.results()

    def get_kv_connector_stats(self) -> Stats | None:
        return self._rank.take_stats() if self._rank else None

    def shutdown(self) -> None:
        if self._rank:
            self._rank.close()

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request is not scheduled until its whole cache is here."""

    def save_kv_layer(self, layer_name: str, kv_layer: Tensor, attn_metadata: Any, **kwargs: Any) -> None:
        """A proxy calls the generation server only after prefill, so nothing could leave sooner."""

    def wait_for_save(self) -> None:
        """The receiver reads the blocks where they lie."""

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(cls, *arguments: Any) -> Metrics:
        return Metrics(*arguments)
