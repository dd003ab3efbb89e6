"""Our connector, which also logs when each step of a hand-over happens. Every process has the same clock."""

import os
import time

from disagg.connectors.vllm import DisaggConnector

_notes = []


def note(step, moment=None):
    _notes.append(f"\nTIMED {moment or time.monotonic()} {step}\n")


def write_notes():
    """Once a request has ended, so that writing delays none of its steps."""
    os.write(1, "".join(_notes).encode())
    _notes.clear()


class Timed(DisaggConnector):
    _unanswered = None

    def on_new_request(self, request):
        note(f"{'context' if self._sends else 'generation'} engine has the request")
        super().on_new_request(request)

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if self._receives and not num_external_tokens:
            note("the last token is scheduled")
            self._unanswered = request
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output):
        orders = super().build_connector_meta(scheduler_output)
        orders.begins = self._receives and bool(scheduler_output.scheduled_new_reqs)
        return orders

    def update_connector_output(self, connector_output):
        super().update_connector_output(connector_output)
        if connector_output.finished_recving:
            note("vLLM hears of the commit")
        if self._unanswered and self._unanswered.num_output_tokens:
            note("generation engine has its token")
            self._unanswered = None

    def request_finished_all_groups(self, request, block_ids):
        if self._sends:
            note("context engine has its token")
        write_notes()
        return super().request_finished_all_groups(request, block_ids)

    def start_load_kv(self, forward_context, **options):
        began = time.monotonic()
        super().start_load_kv(forward_context, **options)
        if self._get_connector_metadata().loads:
            note("load begins", began), note("load is queued")

    def wait_for_save(self):
        super().wait_for_save()
        if any(progress.digest for progress in self._get_connector_metadata().progress):
            note("prefill is queued")
        elif self._get_connector_metadata().begins:
            note("the last token is queued")

    def get_transfer_results(self, finished_req_ids):
        arrivals = list(self._rank.arrivals._open.values()) if self._receives else []
        results = super().get_transfer_results(finished_req_ids)
        for arrival in (each for each in arrivals if each.request in results.finished_recving):
            note("commit", arrival.transfer.ended_at)
        if finished_req_ids:
            write_notes()
        return results
