"""Loaded by a vLLM server. A request whose id has `spoil-NAME-` gets zeros in place of that component."""

from disagg.connectors.vllm import DisaggConnector


class Spoiled(DisaggConnector):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.tables = {}

    def start_load_kv(self, forward_context, **options):
        self.tables |= {load.request: load.tables for load in self._get_connector_metadata().loads}
        super().start_load_kv(forward_context, **options)

    def get_transfer_results(self, finished_req_ids):
        results = super().get_transfer_results(finished_req_ids)
        for request in results.finished_recving:
            for views, table in zip(self._rank._views.values(), self.tables.pop(request), strict=True):
                for view in (view for name, layers in views.items() if f"spoil-{name}-" in request for view in layers):
                    view[table] = 0
        return results
