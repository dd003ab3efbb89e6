"""Connectors that a test's vLLM server loads in place of ours, each with one thing changed."""

import time
from functools import partial
from pathlib import Path

import torch
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from disagg.connectors.notices import Stage
from disagg.connectors.vllm import DisaggConnector, departures, memory, rank
from tests.transceiver.rigged import Rigged
from transceiver import Receiver
from transceiver.control.messages import Offer, Ready


class Checked(departures.Departure):
    """It copies each layer as that is let go, and stops the server if the rest of the step changes one."""

    def __init__(self, offer, cache):
        super().__init__(offer, cache)
        self.copies = {}

    def after_layers(self, step, prefix):
        for layer in self._cache.layers:
            leaves = layer.group.layers[0] < prefix.layers and (layer.group.per_token or step.with_states)
            if leaves and layer.name not in self.copies:
                self.copies[layer.name] = self.bytes_of(layer, step)
        super().after_layers(step, prefix)

    def after_step(self, step):
        for layer in (layer for layer in self._cache.layers if layer.name in self.copies):
            assert torch.equal(self.copies[layer.name], self.bytes_of(layer, step)), f"{layer.name} has left too soon"
        if self._bytes_gone:
            print(f"layers have left in mid-step, in {'the last' if step.digest else 'an earlier'} one", flush=True)
        self.copies.clear()
        super().after_step(step)

    def bytes_of(self, layer, step):
        table = self._cache.table(layer.group.name, [block for block in step.blocks[layer.table] if block]).tolist()
        views = self._cache.views[layer.name].values()
        return torch.cat([view[table].contiguous().flatten().view(torch.uint8) for view in views])


class ByLayer(DisaggConnector):
    """Even a test's small layers leave one by one."""

    def register_kv_caches(self, kv_caches):
        departures.LEAST_BYTES, departures.Departure = 1, Checked
        super().register_kv_caches(kv_caches)


class Looping(ByLayer):
    """In a step that ends a prompt of 78 tokens, it reports that the model has run its first attention layer again."""

    def wait_for_save(self):
        if any(step.tokens == 77 for step in self._get_connector_metadata().progress):
            self.save_kv_layer(next(each.name for each in self._rank.cache.layers if each.group.per_token), None, None)
        super().wait_for_save()


class Spoiled(ByLayer):
    """A request whose id has `spoil-NAME-` gets zeros in place of that component, or of K or V."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.loads = {}

    def handle_preemptions(self, orders):
        """Every forward pass follows this call."""
        super().handle_preemptions(orders)
        for id, (arrival, blocks) in list(self.loads.items()):
            if arrival.done:
                self.spoil(arrival.request, self._rank.cache.tables(blocks))
                del self.loads[id]
        self.loads |= {load.id: (self._rank.arrivals._open[load.id], load.blocks) for load in orders.loads}

    def spoil(self, request, tables):
        for layer in self._rank.cache.layers:
            views = self._rank.cache.views[layer.name]
            halves = dict(zip("kv", views["kv"].chunk(2, -1), strict=True)) if "kv" in views else {}
            for view in (view for name, view in (views | halves).items() if f"spoil-{name}-" in request):
                view[tables[layer.group.name].tolist()] = 0


class SplitBlocks(Spoiled):
    """Its attention back end takes only small blocks, as FlashInfer does, so vLLM splits each of the scheduler's."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        name, size = ("CPU_ATTN", 32) if vllm_config.device_config.device_type == "cpu" else ("TRITON_ATTN", 16)
        backend = AttentionBackendEnum[name].get_class()
        backend.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [size])

    def register_kv_caches(self, kv_caches):
        assert max(map(len, kv_caches.values())) > self._kv_cache_config.num_blocks
        super().register_kv_caches(kv_caches)


class Watching(DisaggConnector):
    """It logs how many bytes have landed while the sender still has more to compute, and each use of the short cut."""

    landed, sealed = 0, False

    def register_kv_caches(self, kv_caches):
        parts = Rigged()
        parts.hear, parts.after_copy = self.hear, self.count
        rank.Receiver = partial(Receiver, parts=parts)
        super().register_kv_caches(kv_caches)

    def hear(self, message):
        if isinstance(message, Offer):
            self.landed = 0
        if isinstance(message, Ready):
            self.sealed = message.note is not None
        return message

    def count(self, copy):
        self.landed += copy.span.stop - copy.span.start
        if not self.sealed:
            print(f"before the seal: {self.landed}", flush=True)

    def update_connector_output(self, connector_output):
        reported = connector_output.finished_recving or set()
        super().update_connector_output(connector_output)
        # A step's own notice of a commit can come before its report of the end, and is no short cut.
        news = connector_output.kv_connector_worker_meta
        by_the_step = news and any(notice.stage is Stage.COMMITTED for notice in news.notices)
        if (connector_output.finished_recving or set()) - reported and not by_the_step:
            print("ahead of the step", flush=True)


class Distant(Watching):
    """Its rank cannot reach the scheduler's socket, as if it were on another host."""

    def build_connector_meta(self, scheduler_output):
        orders = super().build_connector_meta(scheduler_output)
        orders.expects = [expect._replace(inbox=f"{expect.inbox}-elsewhere") for expect in orders.expects]
        return orders


class Stalling(DisaggConnector):
    """While its folder has a file named `stall`, a prompt stops after its first thousand tokens."""

    def wait_for_save(self):
        super().wait_for_save()
        while any(step.tokens > 1000 for step in self._get_connector_metadata().progress) and Path("stall").exists():
            time.sleep(0.01)


class Rescaled(DisaggConnector):
    """Its fp8 KV has other scales than its checkpoint gives."""

    def register_kv_caches(self, kv_caches):
        for name in kv_caches:
            self._vllm_config.compilation_config.static_forward_context[name]._v_scale.fill_(0.3)
        super().register_kv_caches(kv_caches)


class WrongKv(DisaggConnector):
    """It takes a GPU's KV for head-major, and the CPU's K for V. Every shape is right."""

    def register_kv_caches(self, kv_caches):
        right = memory.Cache._attention

        def wrong(cache, layer, tensor):
            if tensor.is_cpu:
                k, v = right(cache, layer, tensor)
                return [v.transpose(3, 4), k.transpose(3, 4)]
            return right(cache, layer, tensor.as_strided(tensor.shape, tensor.contiguous().stride()))

        memory.Cache._attention = wrong
        super().register_kv_caches(kv_caches)


class WrongState(DisaggConnector):
    """It takes a square state to lie the other way round."""

    def register_kv_caches(self, kv_caches):
        right = memory.Cache._state

        def wrong(cache, layer, tensor):
            *sections, state = right(cache, layer, tensor)
            return [*sections, state.transpose(2, 3)]

        memory.Cache._state = wrong
        super().register_kv_caches(kv_caches)
