"""The kernels in plain PyTorch. An answer's tokens, which do little work on much cache, go through numba in place."""

from disagg.kernels.cpu.attention import attend
from disagg.kernels.cpu.conv import convolve
from disagg.kernels.cpu.recurrence import recur
from disagg.kernels.cpu.tokenwise import add_norm, blend, gate, grouped, norm, projection, rotate

__all__ = ["add_norm", "attend", "blend", "convolve", "gate", "grouped", "norm", "projection", "recur", "rotate"]
