"""The kernels for NVIDIA GPUs: libraries where they serve, and Triton for all that reads or writes the pool's pages.

No kernel is specialised on anything that changes from step to step, so one warm-up compiles them all.
"""

import os
from pathlib import Path

# Triton would otherwise multiply fp32 matrices with 10 bits of mantissa.
os.environ.setdefault("TRITON_F32_DEFAULT", "tf32x3")
# fla would otherwise tune its kernels for a minute, for each new shape of model.
os.environ.setdefault("FLA_CACHE_MODE", "default")
os.environ.setdefault("FLA_CONFIG_DIR", str(Path(__file__).parent / "tuned"))

from disagg.kernels.gpu.attention import attend
from disagg.kernels.gpu.conv import convolve
from disagg.kernels.gpu.experts import blend, grouped
from disagg.kernels.gpu.recurrence import recur
from disagg.kernels.gpu.tokenwise import add_norm, gate, norm, projection, rotate

__all__ = ["add_norm", "attend", "blend", "convolve", "gate", "grouped", "norm", "projection", "recur", "rotate"]
