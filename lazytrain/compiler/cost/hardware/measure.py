"""Measures this machine in about half a minute. Run as a module, it prints the profile as JSON."""

import statistics
import sys
from pathlib import Path
from typing import cast

import psutil
import torch

from lazytrain.compiler.cost.hardware import device_name, kernels
from lazytrain.compiler.cost.hardware.links import disk_rates
from lazytrain.ir.base import Device
from lazytrain.ir.hardware import Hardware
from lazytrain.system import heap
from lazytrain.system.machine import free_disk, free_memory
from lazytrain.system.pool import Pool
from lazytrain.system.sizes import MIB

# For a machine with no usable disk: no plan made here will use one, and a SATA drive is a fair guess for others.
_UNMEASURED_DISK_RATE = 5e8
_QUIET_PERCENT = 25
_PASSES = 3  # before the disk is measured, and again after


def measure(device: Device, scratch: Path | None) -> Hardware:
    on_gpu, load = device == "cuda", psutil.cpu_percent(interval=0.3)
    # A shared machine's speed wanders, and a step meets its usual speed, not its best. So the passes are spread out.
    passes, disk = [_rates(device) for _ in range(_PASSES)], disk_rates(scratch, device)
    passes += [_rates(device) for _ in range(_PASSES)]
    rates = {name: statistics.median(each[name] for each in passes if name in each) for name in passes[0]}
    figures = {
        "name": device_name(device),
        "device": device,
        "capacity_bytes": {
            "device": int((torch.cuda.mem_get_info()[0] if on_gpu else free_memory()) * 0.9),
            "host": int(free_memory() * 0.9) if on_gpu else 0,
            "disk": int(free_disk(scratch) * 0.9) if scratch and disk else 0,
        },
        "has_bf16": _half(device) == torch.bfloat16,
        "num_threads": torch.get_num_threads(),
        **{
            f"{half}{kind}_efficiency": min(rates.pop(half + kind) / rates[flops], 1.0)
            for half, flops in (("", "fp32_flops"), ("half_", "bf16_flops"))
            for kind in ("convolution", "attention")
            if half + kind in rates
        },
        "update_rates": {kind: kernels.update_rates(kind) for kind in dict.fromkeys((device, "cpu"))},
        "kernel_seconds": 1 / rates.pop("kernels"),
        "disk_read_rate": disk[0] if disk else _UNMEASURED_DISK_RATE,
        "disk_write_rate": disk[1] if disk else _UNMEASURED_DISK_RATE,
        "disk_drag": disk[2] if disk and not on_gpu else 0.0,
        "transfer_seconds": 1e-4,
        "sources": {"transfer_seconds": "assumed"}
        | ({"load": f"measured while other work took {load:.0f}% of the cores"} if load > _QUIET_PERCENT else {})
        | ({} if disk else dict.fromkeys(("disk_read_rate", "disk_write_rate"), "assumed: no disk could be used")),
    }
    return Hardware.model_validate(figures | rates)


def _half(device: Device) -> torch.dtype:
    is_emulated = device == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.float16 if is_emulated else torch.bfloat16


def _rates(device: Device) -> dict[str, float]:
    memory_rate = kernels.memory_rate(device)
    upload_rate, download_rate = kernels.link_rates(device)
    fp32_flops, half_flops = (kernels.matmul_rate(device, each, memory_rate) for each in (torch.float32, _half(device)))
    rates = {"fp32_flops": fp32_flops, "bf16_flops": half_flops}
    # Where 16 bits are emulated, these would take minutes.
    for half, dtype in [("", torch.float32)] + [("half_", _half(device))] * (half_flops > fp32_flops / 4):
        rates[f"{half}convolution"] = kernels.convolution_rate(device, dtype, memory_rate)
        rates[f"{half}attention"] = kernels.attention_rate(device, dtype, memory_rate)
    if device == "cpu":
        rates |= {"draw_rate": kernels.draw_rate(), "function_rate": kernels.function_rate(memory_rate)}
    return rates | {
        "memory_rate": memory_rate,
        "kernels": 1 / kernels.kernel_seconds(device),
        "upload_rate": upload_rate,
        "download_rate": download_rate,
        "device_update_rate": kernels.update_rate(device),
        "host_update_rate": kernels.update_rate("cpu"),
    }


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[2]))
    with heap.bounded(), Pool(512 * MIB).used():
        print(measure(cast(Device, sys.argv[1]), Path(sys.argv[3]) if sys.argv[3] else None).model_dump_json())
