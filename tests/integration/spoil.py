"""A rank at which one component arrives as zeros. A request's label names the component: `spoil conv_b`."""

import numpy as np
import torch

from disagg.engine import rank
from disagg.pool.pool import FreePages, Pool
from tests.caches import Holder, unsharded
from transceiver.receiving.incoming import Incoming
from transceiver.receiving.receiver import Receiver


def run(pipe, model, options, seat):
    start, land, holders = Receiver.__init__, Incoming._land, []

    def remember_memory(receiver, memory, *arguments):
        holders.append(Holder(memory, {}))
        start(receiver, memory, *arguments)

    def spoil_then_land(incoming, *arguments):
        zeros = {
            (g, layer, c): np.zeros_like(tensor)
            for (g, layer, c), tensor in unsharded(model.spec, incoming.tokens).items()
            if incoming.key.endswith(f"spoil {model.spec.groups[g].components[c].name}")
        }
        with torch.inference_mode():
            holders[0].write(zeros, incoming.tables)
        if seat.device.type == "cuda":
            torch.cuda.synchronize(seat.device)
        land(incoming, *arguments)

    Receiver.__init__, Incoming._land = remember_memory, spoil_then_land
    rank.run(pipe, model, options, seat)


def run_in_nan(pipe, model, options, seat):
    """A rank whose pages are full of NaN whenever a request gets them."""
    take = FreePages.take

    def take_poisoned(pool, count):
        pages = take(pool, count)
        pool.data.view(pool.capacity, -1)[torch.from_numpy(pages).long()] = 0xFF
        return pages

    Pool.take = take_poisoned
    rank.run(pipe, model, options, seat)
