"""Our connector, which also logs when each step of a hand-over happens. Every process has the same clock."""

import os
import time

from disagg.connectors.vllm import DisaggConnector


def note(step, moment=None):
    os.write(1, f"\nTIMED {moment or time.monotonic()} {step}\n".encode())


class Timed(DisaggConnector):
    def on_new_request(self, request):
        note(f"{'context' if self._sends else 'generation'} engine has the request")
        super().on_new_request(request)

    def request_finished_all_groups(self, request, block_ids):
        if self._sends:
            note("context engine has its token")
        return super().request_finished_all_groups(request, block_ids)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if self._receives:
            note("blocks are reserved" if num_external_tokens else "generation engine schedules the last token")
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def start_load_kv(self, forward_context, **options):
        began = time.monotonic()
        super().start_load_kv(forward_context, **options)
        if self._get_connector_metadata().loads:
            note("load begins", began)

    def wait_for_save(self):
        super().wait_for_save()
        if any(progress.digest for progress in self._get_connector_metadata().progress):
            note("prefill is queued")
        elif self._get_connector_metadata().begins:
            note("the last token is queued")

    def build_connector_meta(self, scheduler_output):
        orders = super().build_connector_meta(scheduler_output)
        orders.begins = self._receives and bool(scheduler_output.scheduled_new_reqs)
        return orders

    def get_transfer_results(self, finished_req_ids):
        arrivals = dict(self._rank._arrivals)
        results = super().get_transfer_results(finished_req_ids)
        for request in results.finished_recving:
            note("commit", arrivals[request].transfer.ended_at), note("vLLM asks for the news")
        return results
