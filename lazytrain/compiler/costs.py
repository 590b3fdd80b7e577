"""Turns measured work into seconds, and live tensors into the memory that a process really takes."""

from collections.abc import Collection
from dataclasses import dataclass

from lazytrain.compiler.capture.work import Work
from lazytrain.compiler.ranks import links
from lazytrain.ir.base import Tier
from lazytrain.ir.hardware import Hardware
from lazytrain.ir.mesh import Axis, Mesh
from lazytrain.ir.options import Precision
from lazytrain.ir.plan import Memory
from lazytrain.sizes import KIB, MIB

# Python looks at every operator of a layer whose matmul outputs are kept.
SELECTIVE_KERNEL_SECONDS = 25e-6
# On a CPU, each micro-batch's thread has a team of its own, and the teams get in each other's way.
_THREADED_SLOWDOWN = 1.15
# On a CPU, tensors push Python's code out of the cache between operators. Calibrated on real models.
_COLD_CODE_SLOWDOWN = 3.5
# For each axis of ranks: gloo's buffers and threads, and NCCL's, which are assumed.
_CHANNEL_BYTES = {"cpu": 4 * MIB, "cuda": 512 * MIB}


@dataclass(frozen=True)
class Prices:
    hardware: Hardware
    precision: Precision
    num_micro_batches: int
    mesh: Mesh

    def seconds(self, work: Work) -> float:
        hardware, on_cpu = self.hardware, self.hardware.device == "cpu"
        flops = work.flops + work.convolution_flops * (1 / hardware.convolution_efficiency - 1)
        flops += work.attention_flops * (1 / hardware.attention_efficiency - 1)
        seconds = flops / (hardware.fp32_flops if self.precision == "fp32" else hardware.bf16_flops)
        seconds += work.num_draws / hardware.draw_rate if hardware.draw_rate else 0.0
        seconds += self.traffic_seconds(work.traffic_bytes)
        seconds += work.num_kernels * hardware.kernel_seconds * (_COLD_CODE_SLOWDOWN if on_cpu else 1)
        threaded = on_cpu and self.num_micro_batches > 1 and hardware.num_threads > 1
        return seconds * (_THREADED_SLOWDOWN if threaded else 1)

    def exchange_seconds(self, axes: Collection[Axis], sent_bytes: float, count: float = 1) -> float:
        return links.seconds(self.hardware, self.mesh, axes, sent_bytes, count)

    def traffic_seconds(self, nbytes: float) -> float:
        return nbytes / self.hardware.memory_rate if self.hardware.memory_rate else 0.0

    def transfer_seconds(self, nbytes: int, source: Tier, destination: Tier) -> float:
        return self.hardware.transfer_seconds + nbytes / self.hardware.link_rate(source, destination)


def outside_arenas(
    prices: Prices, workspace_bytes: int, num_kernels: int, num_buffers: int, largest_bytes: int, threads: int
) -> dict[Tier, Memory]:
    """What a run needs beside its arenas. `num_kernels` counts a forward pass on each of the `threads`."""
    # The interpreter and its plan, autograd's graph, and the libraries' code, which is paged in as it first runs.
    bookkeeping = 12 * MIB + num_buffers * 12 * KIB + num_kernels * KIB + min(num_kernels * 32 * KIB, 12 * MIB)
    num_axes = len(prices.mesh.used())
    bookkeeping += _CHANNEL_BYTES["cpu"] * (num_axes + 1) * bool(num_axes)
    if prices.hardware.device == "cuda":
        # A cuBLAS workspace for each thread, and blocks that the caching allocator has split.
        device = Memory(
            arena_bytes=0,
            workspace_bytes=workspace_bytes,
            overhead_bytes=(32 + 32 * threads) * MIB + workspace_bytes // 4 + _CHANNEL_BYTES["cuda"] * num_axes,
        )
        host = Memory(arena_bytes=0, overhead_bytes=bookkeeping + 16 * MIB)
    else:
        # Matmul libraries pack their operands into buffers that they keep, a set for each thread.
        team = prices.hardware.num_threads * min(MIB + largest_bytes // 2, 10 * MIB)
        libraries = 2 * MIB + team + (threads - 1) * team // 2
        slack = workspace_bytes // 8
        device = Memory(
            arena_bytes=0,
            workspace_bytes=workspace_bytes,
            overhead_bytes=bookkeeping + libraries + slack,
            pool_bytes=workspace_bytes + slack,
        )
        host = Memory(arena_bytes=0)
    return {"device": device, "host": host, "disk": Memory(arena_bytes=0)}
