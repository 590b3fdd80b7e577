"""Checks the arguments of `compile`, and works out the ranks, the hardware and the budgets that they mean."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, get_args

import torch

from lazytrain.compiler.cost import hardware as profiles
from lazytrain.compiler.trace.optimizers import torch_rules
from lazytrain.distributed.world import ranks_on_this_machine
from lazytrain.errors import OptionError, did_you_mean
from lazytrain.ir.base import TIERS, Device, Tier
from lazytrain.ir.hardware import Hardware
from lazytrain.ir.mesh import MOST_RANKS
from lazytrain.ir.options import Degree, Options
from lazytrain.ir.precision import FULL, NUMERICS
from lazytrain.models.prepare import is_16_bit
from lazytrain.models.weights import Weight
from lazytrain.optim import checked_options
from lazytrain.optim.torch_optim import TorchOptim, as_optimizers
from lazytrain.options import OPTIONS
from lazytrain.system import machine
from lazytrain.system.sizes import parse_size

_DEGREES: tuple[Degree, ...] = get_args(Degree)
BUDGET_OPTIONS: dict[Tier, str] = {"device": "device_memory", "host": "host_memory", "disk": "disk"}
_FREE_SHARE = 0.9


@dataclass(frozen=True)
class Ranks:
    """The parallelism that was asked for. None for `degrees` or `zero` leaves that choice to the compiler."""

    count: int = 1
    degrees: dict[Degree, int] | None = None
    zero: int | None = None
    tp_plan: Mapping[str, str] | None = None


def count_ranks(parallel: object) -> int:
    return _read(parallel)[0]


def asked_ranks(given: Mapping[str, Any]) -> Ranks:
    """Read the options about ranks, and refuse those that contradict each other."""
    count, degrees = _read(given["parallel"])
    tp_plan = given["tp_plan"]
    if tp_plan and not (isinstance(tp_plan, Mapping) and all(type(t) is str for i in tp_plan.items() for t in i)):
        raise OptionError("tp_plan must map names of modules to styles, as in {'blocks.*.up': 'colwise'}.")
    if count > 1 and given["policy"] != "optimal":
        raise OptionError(f"policy={given['policy']!r} is a schedule for one device. Leave out policy or parallel.")
    for name, idle, axis in (
        ("zero", ("auto", 0), "dp"),
        ("compress_gradients", ("none",), "dp"),
        ("pipeline_schedule", ("auto",), "pp"),
    ):
        if given[name] not in idle and degrees is not None and axis not in degrees:
            raise OptionError(
                f"{name}={given[name]!r} needs ranks along {axis}. Give parallel={{'{axis}': 2}} or more."
            )
    if given["compress_gradients"] == "powersgd" and given["zero"] in (2, 3):
        raise OptionError("PowerSGD keeps a residual as large as the whole gradient. Use it with zero=0 or zero=1.")
    if given["pipeline_schedule"] == "pipedream":
        numerics = NUMERICS.get(given["precision"])
        if given["max_grad_norm"] is not None or (numerics and numerics.scales_loss):
            raise OptionError(
                "PipeDream updates before the whole gradient is known. Use max_grad_norm=None, and no fp16."
            )
        if {"dp", "ep"} & set(degrees or ()):
            raise OptionError("PipeDream updates after each micro-batch, on one replica. Leave out dp and ep.")
    return Ranks(count, degrees, None if given["zero"] == "auto" else given["zero"], tp_plan or None)


def _read(parallel: object) -> tuple[int, dict[Degree, int] | None]:
    """The number of ranks in `parallel`, and the degree of each kind of parallelism if it settles them."""
    example = "as in {'dp': 2, 'pp': 2}, or a number of ranks"
    if parallel is not None and not isinstance(parallel, Mapping):
        if not _is_count(parallel):
            raise OptionError(f"parallel={parallel!r} is not a number from 1 to {MOST_RANKS}. Give degrees, {example}.")
        assert isinstance(parallel, Integral)
        return int(parallel), {} if parallel == 1 else None
    given = dict(parallel or {})
    for name, degree in given.items():
        if name not in _DEGREES or not _is_count(degree):
            raise OptionError(
                f"parallel cannot have {name}={degree!r}. Give whole degrees of {', '.join(_DEGREES)}, {example}."
            )
    degrees = {name: int(given[name]) for name in _DEGREES if given.get(name, 1) > 1}
    if "tp" in degrees and "sp" in degrees:
        raise OptionError("sp is tensor parallelism with the norms split too. Give tp or sp, and not both.")
    if math.prod(degrees.values()) > MOST_RANKS:
        raise OptionError(f"parallel={degrees} is more than {MOST_RANKS} ranks. Use smaller degrees.")
    return math.prod(degrees.values()), degrees


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and 1 <= int(value) <= MOST_RANKS


@dataclass(frozen=True)
class Request:
    """What to plan for: checked options, a hardware profile, and a budget in bytes for each tier."""

    options: Options
    hardware: Hardware
    budgets: dict[Tier, int]
    fixed_budgets: dict[Tier, int]  # those that do not depend on what is free right now
    ranks: Ranks = field(default_factory=Ranks)
    in_expectation: bool = False  # whether `auto` may split a batch whose gradient only keeps its expectation
    listed: bool = False  # whether the example is a list, whose length pins the micro-batches
    hasty: bool = False  # whether the first plan that fits will do
    expert_parts: int = 1  # into which each mixture's experts are cut


def resolve(arguments: Mapping[str, Any], weights: Sequence[Weight]) -> Request:
    """Turn the arguments of `compile` into a request, with the defaults, the precision and the budgets filled in."""
    given = _checked(arguments)
    if not isinstance(given["optimizer"], str):
        given["optimizer"], given["torch_rules"] = TorchOptim.name, torch_rules(given["optimizer"], weights)
    ranks = asked_ranks(given)
    sizes = {
        name: "auto" if given[name] in (None, "auto") else parse_size(given[name], name)
        for name in BUDGET_OPTIONS.values()
    }
    local = given["hardware"] in (None, "auto")
    hardware = profiles.this_machine(_local_device(given["device"])) if local else profiles.named(given["hardware"])
    if given["device"] not in (None, hardware.device):
        raise OptionError(f"device={given['device']!r} contradicts the hardware {hardware.name}. Leave device out.")
    if local and ranks.count > 1:
        hardware = hardware.model_copy(update={"ranks_per_machine": ranks_on_this_machine() or ranks.count})
    fast_halves = hardware.bf16_flops > 1.2 * hardware.fp32_flops
    automatic = hardware.mixed_precision if is_16_bit(weights) and fast_halves else FULL
    options = Options.model_validate(
        {name: given[name] for name in Options.model_fields if name in given}
        | sizes
        | {"device": hardware.device, "parallel": ranks.degrees or {}, "zero": ranks.zero or 0}
        | {"pipeline_schedule": "1f1b" if given["pipeline_schedule"] == "auto" else given["pipeline_schedule"]}
        | {"precision": automatic if given["precision"] == "auto" else given["precision"]}
    )
    defaults: dict[Tier, int] = {} if local else dict(hardware.capacity_bytes)
    if local and hardware.device == "cpu" and options.state_home != "host" and options.policy == "optimal":
        defaults["host"] = 0  # on a CPU, the host is the same RAM as the device, so offloading to it frees nothing
    known = defaults | {tier: size for tier in TIERS if isinstance(size := options.budget(tier), int)}
    fixed = {tier: known[tier] for tier in TIERS if tier in known}
    sharing = min(ranks.count, hardware.ranks_per_machine)
    budgets = {t: fixed[t] if t in fixed else free_budget(t, hardware.device, fixed, sharing) for t in TIERS}
    _check_pins(options, budgets)
    return Request(options, hardware, budgets, fixed, ranks)


def _checked(arguments: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: option.default for name, option in OPTIONS.items()}
    for name in arguments.keys() - defaults.keys():
        hint = did_you_mean(name, defaults) or f"The options are: {', '.join(sorted(defaults))}."
        raise OptionError(f"compile has no option {name!r}. {hint}")
    given: dict[str, Any] = defaults | dict(arguments)
    given["device"] = _device_type(given["device"])
    given |= {name: _plain(given[name]) for name, option in OPTIONS.items() if option.is_number}
    for name in ("sequence_pieces", "powersgd_rank"):
        if not (type(given[name]) is int and 0 < given[name] <= MOST_RANKS):
            raise OptionError(f"{name}={given[name]!r} must be a whole number from 1 to {MOST_RANKS}.")
    choices = {name: option.choices for name, option in OPTIONS.items()} | {"device": (None, *get_args(Device))}
    if not isinstance(given["optimizer"], str):
        given["optimizer"], choices["optimizer"] = as_optimizers(given["optimizer"]), ()
        if given["optimizer_options"]:
            raise OptionError("optimizer_options are for an optimizer that is given by name. Set torch's own itself.")
    for name, values in choices.items():
        if values and given[name] not in values:
            usable = ", ".join(repr(value) for value in values if value is not None)
            raise OptionError(f"{name}={given[name]!r} is not known. Use one of: {usable}.")
    if not isinstance(settings := given["optimizer_options"] or {}, Mapping):
        raise OptionError(f"optimizer_options={settings!r} must be a dict, such as {{'density': 0.25}}.")
    # With the defaults filled in, so that a plan and its checkpoints keep their meaning if those change.
    settings = {name: _plain(value) for name, value in settings.items()}
    if isinstance(given["optimizer"], str):
        settings = checked_options(given["optimizer"], settings).model_dump(exclude_none=True)
    given["optimizer_options"] = settings
    if not isinstance(given["compile_blocks"], bool):
        raise OptionError(f"compile_blocks={given['compile_blocks']!r} must be True or False.")
    norm, count = given["max_grad_norm"], given["micro_batches"]
    if norm is not None and not (type(norm) in (int, float) and 0 < norm < math.inf):
        raise OptionError(f"max_grad_norm={norm!r} must be a positive number, or None for no clipping.")
    if count != "auto" and not (type(count) is int and count > 0):
        raise OptionError(f"micro_batches={count!r} must be 'auto' or a whole number from 1 up.")
    return given


def _plain(value: object) -> object:
    """Convert a NumPy number to Python's own, and leave any other value alone."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def _device_type(device: object) -> object:
    """The device's type without its index. A run uses torch's current GPU, so an index may only repeat that."""
    if not isinstance(device, str | torch.device):
        return device
    kind, _, index = str(device).partition(":")
    current = torch.cuda.current_device() if kind == "cuda" and index and torch.cuda.is_available() else 0
    if kind == "cuda" and index not in ("", str(current)):
        raise OptionError(
            f"device={str(device)!r} is not the current GPU, cuda:{current}. "
            "Choose one with CUDA_VISIBLE_DEVICES, and pass device='cuda'."
        )
    return None if device == "auto" else kind if kind in ("cpu", "cuda") else device


def _local_device(device: Device | None) -> Device:
    if device == "cuda" and not torch.cuda.is_available():
        raise OptionError("device='cuda', but torch finds no GPU. Use device='cpu', or plan for a GPU with hardware=.")
    return device or ("cuda" if torch.cuda.is_available() else "cpu")


def free_budget(tier: Tier, device: Device, fixed: Mapping[Tier, int], num_ranks: int = 1) -> int:
    """A default budget from what is free, for each of `num_ranks` on this machine, which share all but their GPUs."""
    if tier == "disk":
        scratch = machine.default_scratch()
        free = machine.free_disk(scratch) // num_ranks if scratch else 0
    elif tier == "device" and device == "cuda":
        free = torch.cuda.mem_get_info()[0]
    else:
        free = machine.free_memory() // num_ranks
        if device == "cpu":  # both tiers are the same RAM
            free -= fixed.get("host" if tier == "device" else "device", free // 2)
    usable = max(int(free * _FREE_SHARE), 0)
    # Four significant bits, so that small changes in what is free do not change the plan.
    coarse = max(usable.bit_length() - 4, 0)
    return usable >> coarse << coarse


def _check_pins(options: Options, budgets: dict[Tier, int]) -> None:
    if options.activations == "offload" and not budgets["host"] and not budgets["disk"]:
        raise OptionError("activations='offload' has nowhere to go. Give host_memory or disk a budget above 0.")
