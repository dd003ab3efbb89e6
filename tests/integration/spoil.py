"""A rank at which one component arrives as zeros. A request's label names the component: `spoil conv_b`."""

import numpy as np
import torch

from disagg.engine import rank
from disagg.pool.pool import FreePages, Pool
from tests.caches import Holder, unsharded
from tests.transceiver.rigged import Rigged
from transceiver import Receiver


def run(pipe, model, options, seat):
    def receiver(memory, *arguments):
        """It zeroes the component after each copy, so the last one leaves nothing of it before the commit."""

        def spoil(copy):
            for key, incoming in real.transfers.items():
                if "spoil" in key and incoming.tables is copy.destination:
                    zero(Holder(memory, {}), key, incoming)

        parts = Rigged()
        parts.after_copy = spoil
        real = Receiver(memory, *arguments, parts=parts)
        return real

    def zero(holder, key, incoming):
        zeros = {
            (g, layer, c): np.zeros_like(tensor)
            for (g, layer, c), tensor in unsharded(model.spec, incoming.tokens).items()
            if key.endswith(f"spoil {model.spec.groups[g].components[c].name}")
        }
        with torch.inference_mode():
            holder.write(zeros, incoming.tables.split())
        if seat.device.type == "cuda":
            torch.cuda.synchronize(seat.device)

    rank.Receiver = receiver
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
