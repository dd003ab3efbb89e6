"""The kernels for the CPU: plain PyTorch, and loops for numba where PyTorch would copy a cache or take many steps."""

from disagg.kernels.cpu.attention import attend
from disagg.kernels.cpu.conv import convolve
from disagg.kernels.cpu.recurrence import recur
from disagg.kernels.cpu.tokenwise import add_norm, blend, gate, grouped, norm, projection, rotate

__all__ = ["add_norm", "attend", "blend", "convolve", "gate", "grouped", "norm", "projection", "recur", "rotate"]
