"""The parts of a rank that touch threads, sockets and devices. A test can give a rank others in their place."""

from collections.abc import Callable
from contextlib import suppress

import torch

from transceiver.control import messages as m
from transceiver.control.codec import Codec
from transceiver.control.sockets import Control, Handler
from transceiver.copy.copier import Copier
from transceiver.copy.cpu.copier import CpuCopier
from transceiver.errors import Unreachable
from transceiver.links import network
from transceiver.links.interface import Linker
from transceiver.links.mapped import MappedLinker
from transceiver.links.ucx.linker import UcxLinker
from transceiver.memory.buffer import TransferBuffer
from transceiver.memory.memory import Memory
from transceiver.routes.staged import messages as staged
from transceiver.runtime import cuda
from transceiver.runtime.loop import Loop
from transceiver.settings import Settings

CODEC = Codec(m.VERSION, m.Message | staged.Message, m.MAX_MESSAGE_ITEMS)


class Parts:
    def loop(self, device: torch.device, tick: Callable[[], None], failed: Callable[[BaseException], None]) -> Loop:
        return Loop(tick, failed, cuda.context(device))

    def control(self, settings: Settings, loop: Loop, handler: Handler) -> Control:
        return Control(loop, CODEC, handler, settings.host, settings.ports, settings.secrets, settings.liveness)

    def copier(self, memory: Memory, loop: Loop) -> Copier:
        if memory.device.type == "cpu":
            return CpuCopier(loop, memory.check_in_place)
        # Triton comes only with CUDA builds of PyTorch.
        from transceiver.copy.gpu.copier import GpuCopier

        return GpuCopier(memory.device, loop, memory.check_in_place)

    def linkers(self, settings: Settings, loop: Loop, buffer: TransferBuffer, host: str) -> list[Linker]:
        """The best first. A mapping takes the place of UCX's own transport within a host, so UCX_TLS rules both."""
        ucx = UcxLinker(buffer, loop, host, settings.ports, settings.transport)
        if network.WITHIN_HOST[buffer.device.type] in ucx.transports:
            with suppress(Unreachable):
                return [MappedLinker(buffer), ucx]
        return [ucx]
