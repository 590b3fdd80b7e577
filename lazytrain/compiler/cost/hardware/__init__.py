"""Hardware profiles: a preset's name, a file or this machine goes in, and the `Hardware` that prices a plan comes out.

This file finds and caches profiles. Read `measure.py` next, for how one is taken.
"""

import hashlib
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

from lazytrain.compiler.cost.hardware.presets import PRESETS
from lazytrain.errors import LazyTrainError, OptionError
from lazytrain.ir.base import Device
from lazytrain.ir.hardware import Hardware
from lazytrain.system.machine import cache_folder, default_scratch, scratch_mount

# Raise this when the measurements change their meaning, so that cached ones are renewed.
_METHOD_VERSION = 8
# A profile that was taken while other work ran understates the machine, so it is kept only this long.
_BUSY_PROFILE_SECONDS = 6 * 3600


def named(hardware: object) -> Hardware:
    """The profile that the `hardware` option gives: a `Hardware`, a preset's name, or a file."""
    if isinstance(hardware, Hardware):
        return hardware
    if isinstance(hardware, str) and hardware.lower() in PRESETS:
        return PRESETS[hardware.lower()]
    if isinstance(hardware, str | os.PathLike) and os.path.exists(hardware):
        return Hardware.load(Path(hardware))
    raise OptionError(
        f"hardware={hardware!r} is neither a preset ({', '.join(PRESETS)}) nor a file from `lazytrain profile`."
    )


def this_machine(device: Device) -> Hardware:
    """This machine's profile, measured once for each device, scratch disk, number of threads and version of torch."""
    path = _cached_at(device)
    with suppress(OptionError, OSError):
        cached = Hardware.load(path)
        if "load" not in cached.sources or time.time() - path.stat().st_mtime < _BUSY_PROFILE_SECONDS:
            return cached
    hardware = measured(device, default_scratch())
    remember(device, hardware)
    return hardware


def is_this_machine(hardware: Hardware) -> bool:
    """Whether a profile is of a device like this machine's, so that blocks can be timed here."""
    return (hardware.device == "cpu" or torch.cuda.is_available()) and hardware.name == device_name(hardware.device)


def device_name(device: Device) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    model = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"CPU ({model}), {torch.get_num_threads()} threads"


def remember(device: Device, hardware: Hardware) -> None:
    with suppress(LazyTrainError):  # a cache that cannot be written only costs the next compile some seconds
        hardware.save(_cached_at(device))


def _cached_at(device: Device) -> Path:
    gpu = torch.cuda.get_device_name() if device == "cuda" else ""
    identity = (_METHOD_VERSION, platform.node(), gpu, torch.get_num_threads(), torch.__version__, scratch_mount())
    return cache_folder() / f"{device}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}.json"


def measured(device: Device, scratch: Path | None) -> Hardware:
    """Measure this machine in a subprocess, whose buffers count against no budget and whose libraries stay there."""
    arguments = [device, str(torch.get_num_threads()), str(scratch or "")]
    result = subprocess.run(
        [sys.executable, "-m", "lazytrain.compiler.cost.hardware.measure", *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        check=False,
    )
    if result.returncode:
        cause = result.stderr.strip().splitlines()[-1] if result.stderr.strip() else f"exit code {result.returncode}"
        raise LazyTrainError(f"Measuring this machine failed: {cause}\nMend that, or pass a profile as hardware.")
    return Hardware.model_validate_json(result.stdout.splitlines()[-1])
