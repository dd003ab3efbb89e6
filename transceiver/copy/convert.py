"""Changes of dtype, as tables that PyTorch fills. The kernels look each element up, and know no number format."""

from functools import cache

import torch

from transceiver.layouts.cache import DTYPES, ITEM_BYTES


def shift(source: str, destination: str) -> int:
    """How many low bits of an element are left out of its index. If any of them is set, the index's last bit is.

    With two bits kept beyond the destination's, that rounds just as all the bits would.
    """
    return DTYPES[source].mantissa - DTYPES[destination].mantissa - 2 if ITEM_BYTES[source] > 2 else 0


@cache
def table(source: str, destination: str, device: torch.device) -> torch.Tensor:
    """The destination's bits, as int32, for each index."""
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
    dropped = shift(source, destination)
    bits = (torch.arange(1 << 8 * ITEM_BYTES[source] - dropped) << dropped).to(integers[ITEM_BYTES[source]])
    converted = bits.view(getattr(torch, source)).float().to(getattr(torch, destination))
    return converted.view(integers[ITEM_BYTES[destination]]).to(device, torch.int32)
