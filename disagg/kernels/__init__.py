"""The operations that models are made of. `cpu` and `gpu` each have them all, and the layers know neither."""

import torch

from disagg.kernels.interface import Kernels


def for_device(device: torch.device | None) -> Kernels:
    # Triton comes only with CUDA builds of PyTorch.
    if device and device.type == "cuda":
        from disagg.kernels import gpu

        return gpu
    from disagg.kernels import cpu

    return cpu
