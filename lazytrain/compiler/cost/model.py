"""The cost model: turns measured work into seconds, and live tensors into the memory that a process really takes."""

from collections.abc import Collection
from dataclasses import dataclass

from lazytrain.compiler.distributed import traffic
from lazytrain.compiler.trace.measurements import Timing, Work
from lazytrain.ir.base import Tier
from lazytrain.ir.hardware import Hardware
from lazytrain.ir.mesh import Axis, Mesh
from lazytrain.ir.plan import Memory
from lazytrain.ir.precision import NUMERICS, Precision
from lazytrain.system.cuda_allocator import LARGE_PAGE_BYTES, NCCL_BYTES, SMALL_PAGE_BYTES
from lazytrain.system.heap import KERNEL_CACHE_BYTES, has_kernel_caches
from lazytrain.system.sizes import KIB, MIB

# On a CPU, each micro-batch's thread has intra-op threads of its own, and these compete for the cores.
_THREADED_SLOWDOWN = 1.15
# On a CPU, tensors push Python's code out of the cache between operators. Calibrated on real models.
_COLD_CODE_SLOWDOWN = 3.5
# For each axis of ranks: gloo's buffers and threads. Beside NCCL's, the network lane's streams have pages of their own.
_CHANNEL_BYTES = {"cpu": 4 * MIB, "cuda": NCCL_BYTES + 64 * MIB}
# For each thread that runs the model, on the GPUs that take most.
_CUBLAS_BYTES = 34 * MIB
# On a CPU, all but small convolutions page in oneDNN's code, and have it generate more.
_LARGE_CONVOLUTION_FLOPS, _CONVOLUTION_CODE_BYTES = 1e7, 11 * MIB
# AdamW reads four values and writes three, so its rate tells how fast memory is.
_UPDATE_BYTES = 28


@dataclass(frozen=True)
class Prices:
    """Converts work and bytes into seconds, for one hardware profile, precision and layout of ranks."""

    hardware: Hardware
    precision: Precision
    num_micro_batches: int  # in one pass
    mesh: Mesh
    num_passes: int = 1

    @property
    def accumulates(self) -> bool:
        """Whether a step has several micro-batches, which then run on threads and add up their gradients."""
        return self.num_micro_batches * self.num_passes > 1

    @property
    def is_threaded(self) -> bool:
        """Whether micro-batches each have intra-op threads of their own."""
        return self.accumulates and self.hardware.num_threads > 1

    def seconds(
        self, work: Work, timing: Timing | None = None, python_kernels: float = 0, copied_bytes: int = 0
    ) -> float:
        """The time of some work. A GPU computes while Python launches, so the slower counts. On a CPU they add up.

        `timing` replaces the estimate if the work was timed. The run adds Python's time for `python_kernels` more
        kernels, and a copy of `copied_bytes`.
        """
        computing, launching = timing or (self._device_seconds(work), self.python_seconds(work.num_kernels))
        computing += self.traffic_seconds(2 * copied_bytes)
        launching += self.python_seconds(python_kernels)
        if self.hardware.device != "cpu":
            return max(computing, launching)
        return (computing + launching) * (_THREADED_SLOWDOWN if self.is_threaded else 1)

    def python_seconds(self, num_kernels: float) -> float:
        """Python's time for launching this many kernels, or for as much other work."""
        slowdown = _COLD_CODE_SLOWDOWN if self.hardware.device == "cpu" else 1
        return num_kernels * self.hardware.kernel_seconds * slowdown

    def _device_seconds(self, work: Work) -> float:
        hardware = self.hardware
        convolution, attention = hardware.convolution_efficiency, hardware.attention_efficiency
        half_rate = hardware.flops(hardware.mixed_precision)  # which autocast reaches in an fp32 run
        if NUMERICS[self.precision].is_16_bit:
            convolution = hardware.half_convolution_efficiency or convolution
            attention = hardware.half_attention_efficiency or attention
            half_rate = hardware.flops(self.precision)
        lost_flops = work.convolution_flops * (1 / convolution - 1) + work.attention_flops * (1 / attention - 1)
        seconds = (work.flops - work.half_flops) / hardware.fp32_flops + work.half_flops / half_rate
        seconds += lost_flops / hardware.flops(self.precision)
        traffic_bytes = work.traffic_bytes
        if hardware.device == "cuda":  # a GPU's matmul fetches its operands while it computes, and packs none
            seconds = max(seconds, self.traffic_seconds((work.operand_bytes + work.product_bytes) / 2))
            traffic_bytes -= work.operand_bytes
        seconds += work.function_numel / hardware.function_rate if hardware.function_rate else 0.0
        seconds += work.num_random_numbers / hardware.draw_rate if hardware.draw_rate else 0.0
        if not hardware.memory_rate:  # its FLOPS cover a layer's usual traffic, and no more
            seconds += work.unpacking_bytes / (_UPDATE_BYTES * hardware.update_rate("device"))
        return seconds + self.traffic_seconds(traffic_bytes)

    def share_of(self, timing: Timing | None, whole: Work, part: Work) -> Timing | None:
        """Scale the measured timing of `whole` down to `part` of it."""
        if timing is None or not whole.num_kernels:
            return None
        computed = self._device_seconds(part) / (self._device_seconds(whole) or 1)
        return Timing(timing.seconds * computed, timing.launch_seconds * part.num_kernels / whole.num_kernels)

    def exchange_seconds(self, axes: Collection[Axis], sent_bytes: float, count: float = 1) -> float:
        return traffic.seconds(self.hardware, self.mesh, axes, sent_bytes, count)

    def traffic_seconds(self, nbytes: float) -> float:
        return nbytes / self.hardware.memory_rate if self.hardware.memory_rate else 0.0

    def transfer_seconds(self, nbytes: int, source: Tier, destination: Tier) -> float:
        return self.hardware.transfer_seconds + nbytes / self.hardware.link_rate(source, destination)


def outside_arenas(
    prices: Prices,
    workspace_bytes: int,
    fragmentation_bytes: int,
    num_kernels: int,
    num_buffers: int,
    largest_bytes: int,
    threads: int,
    convolution_flops: float,
) -> dict[Tier, Memory]:
    """The memory that a run needs beside its arenas. `num_kernels` counts a forward pass on each of the `threads`."""
    # The interpreter and its plan, autograd's graph, and the libraries' code, which is paged in as it first runs.
    bookkeeping = 12 * MIB + num_buffers * 12 * KIB + num_kernels * KIB + min(num_kernels * 32 * KIB, 12 * MIB)
    num_axes = len(prices.mesh.used())
    bookkeeping += _CHANNEL_BYTES["cpu"] * (num_axes + 1) * bool(num_axes)
    if prices.hardware.device == "cuda":
        # The cap leaves a page unused. The arena is rounded up, and the interpreter has small tensors of its own.
        pages = LARGE_PAGE_BYTES + 3 * SMALL_PAGE_BYTES
        device = Memory(
            arena_bytes=0,
            workspace_bytes=workspace_bytes,
            overhead_bytes=fragmentation_bytes + pages + _CUBLAS_BYTES * threads + _CHANNEL_BYTES["cuda"] * num_axes,
        )
        host = Memory(arena_bytes=0, overhead_bytes=bookkeeping + 16 * MIB)
    else:
        # Matmul libraries pack their operands into buffers that they keep, a set for each thread.
        packing = prices.hardware.num_threads * min(MIB + largest_bytes // 2, 10 * MIB)
        libraries = 2 * MIB + packing + (threads - 1) * packing // 2
        if convolution_flops >= _LARGE_CONVOLUTION_FLOPS:
            libraries += _CONVOLUTION_CODE_BYTES
        if has_kernel_caches("cpu", is_16_bit=NUMERICS[prices.precision].is_16_bit):
            libraries += min(KERNEL_CACHE_BYTES, num_kernels * 128 * KIB)
        slack = workspace_bytes // 8
        device = Memory(
            arena_bytes=0,
            workspace_bytes=workspace_bytes,
            overhead_bytes=bookkeeping + libraries + slack,
            pool_bytes=workspace_bytes + slack,
        )
        host = Memory(arena_bytes=0)
    return {"device": device, "host": host, "disk": Memory(arena_bytes=0)}
