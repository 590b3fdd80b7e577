"""Measures the links that leave a process: to the scratch disk, and to the other ranks that torchrun started."""

import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from lazytrain.compiler.cost.hardware.kernels import linear_layer
from lazytrain.compiler.distributed.traffic import ring_bytes
from lazytrain.distributed.communicator import Communicator
from lazytrain.distributed.world import ranks_on_this_machine
from lazytrain.errors import StorageError
from lazytrain.ir.base import Device
from lazytrain.system.scratch import ScratchFile, aligned_memory
from lazytrain.system.sizes import MIB

_DISK_BYTES, _DISK_SECONDS, _DISK_ROUNDS = 256 * MIB, 0.1, 12
# A CPU's plans move smaller chunks, which are slower and disturb the cores more.
_DISK_CALL_BYTES = {"cpu": 4 * MIB, "cuda": 16 * MIB}
_CHUNK_NUMEL = {"cpu": 1 << 21, "cuda": 1 << 26}
_REPEATS = 7


def disk_rates(scratch: Path | None, device: Device) -> tuple[float, float, float] | None:
    """The disk's bytes per second read and written while the cores compute, and the share of speed that those lose."""
    if scratch is None:
        return None
    memory = memoryview(aligned_memory(_DISK_BYTES))
    torch.frombuffer(memory, dtype=torch.float32).uniform_()
    compute, call_bytes = linear_layer(512, "cpu", torch.float32), _DISK_CALL_BYTES[device]

    def calls_a_second(action: Callable[[], object]) -> float:
        started, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < _DISK_SECONDS:
            action()
            count += 1
        return count / seconds

    def beside_compute(move: Callable[[int, memoryview], None]) -> tuple[float, float]:
        pieces = cycle((at, memory[at : at + call_bytes]) for at in range(0, _DISK_BYTES, call_bytes))
        with ThreadPoolExecutor(1) as thread:
            moves = thread.submit(calls_a_second, lambda: move(*next(pieces)))
            speed = calls_a_second(compute)
        return moves.result() * call_bytes, speed

    rounds = []
    try:
        with closing(ScratchFile(scratch, _DISK_BYTES)) as file:
            file.write(0, memory)
            for _ in range(_DISK_ROUNDS):
                alone, reading, writing = calls_a_second(compute), beside_compute(file.read), beside_compute(file.write)
                rounds.append((reading[0], writing[0], 1 - (reading[1] + writing[1]) / 2 / alone))
    except StorageError:
        return None
    read_rate, write_rate, contention = map(statistics.median, zip(*rounds, strict=True))
    return read_rate, write_rate, max(contention, 0.0)


def link_figures(comm: Communicator, device: Device) -> dict[str, Any]:
    """Measure the links between ranks, as fields of a profile. Every rank must call this."""
    local = ranks_on_this_machine() or comm.size
    machines = [range(first, min(first + local, comm.size)) for first in range(0, comm.size, local)]
    figures: dict[str, Any] = {"ranks_per_machine": local}
    if local > 1:
        figures["peer_rate"], figures["exchange_seconds"] = _all_reduce(comm, machines, device)
    if local < comm.size:
        figures["network_rate"], figures["exchange_seconds"] = _all_reduce(comm, [range(comm.size)], device)
    return figures


def _all_reduce(comm: Communicator, groups: Sequence[range], device: Device) -> tuple[float, float]:
    """The bytes per second of a large all-reduce, and the seconds of a small one."""
    where = torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device("cpu")
    channel = comm.channel(groups, where)
    assert channel is not None

    def seconds(numel: int) -> float:
        values, samples = torch.zeros(numel, device=where), []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            channel.all_reduce(values)
            samples.append(time.perf_counter() - started)
        return sorted(samples)[_REPEATS // 2]

    return 2 * ring_bytes(4 * _CHUNK_NUMEL[device], channel.size) / seconds(_CHUNK_NUMEL[device]), seconds(1)
