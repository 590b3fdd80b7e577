"""The options of `lazytrain.compile` as flags, for every command that compiles."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Annotated, Any

import typer

from lazytrain.errors import OptionError

# By name: what the value looks like, and the help. The compiler checks the values and holds the defaults.
_FLAGS = {
    "device": ("cpu|cuda", "Where to compute. Default: the GPU, if there is one."),
    "device_memory": ("SIZE", "The budget on the device, such as 768MiB. Default: what is free."),
    "host_memory": ("SIZE", "The budget in RAM. Default: what is free; 0 on a CPU."),
    "disk": ("SIZE", "The budget on disk; 0 forbids it. Default: what is free."),
    "hardware": ("NAME|FILE", "Plan for a preset (h800, h100, rtx3090, rtx4090) or a profile. Default: this machine."),
    "optimizer": ("NAME", "adamw (default), sgd, adamw8bit, hybrid8bit, adafactor, frugal, galore or badam."),
    "precision": ("NAME", "auto (default), fp32, bf16, fp16 or bf16-lean."),
    "max_grad_norm": ("NUMBER|none", "Clip the gradient to this norm. Default: 1.0."),
    "micro_batches": ("auto|N", "Into how many parts to split a batch."),
    "policy": ("NAME", "optimal (default), or a baseline: paper or megatrain."),
    "activations": ("NAME", "auto (default), or pin every layer to keep, selective, recompute or offload."),
    "state_home": ("NAME", "auto (default), or pin weights, gradients and state to device, host or disk."),
    "compress_activations": ("NAME", "lossless (default), none, or the lossy bf16 or 8bit."),
    "sequence_pieces": ("N", "Into how many pieces MLPs cut a long sequence. Default: 1."),
    "parallel": ("DEGREES", "Such as dp=2,pp=2, out of dp, pp, tp, sp and ep; or a number of ranks to divide."),
    "zero": ("auto|N", "The ZeRO stage, 0 to 3, for dp."),
    "pipeline_schedule": ("NAME", "auto (default), gpipe, 1f1b, interleaved or pipedream, for pp."),
    "compress_gradients": ("NAME", "none (default), bf16 or powersgd, for dp."),
    "powersgd_rank": ("N", "The rank of PowerSGD's factors. Default: 32."),
}
_FOR_RANKS = {"parallel", "zero", "pipeline_schedule", "compress_gradients", "powersgd_rank"}
_NUMERIC = {"max_grad_norm", "micro_batches", "sequence_pieces", "zero", "powersgd_rank"}


def with_compile_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's parameter `options` by the flags. It gets those that were given, ready for `compile`."""
    signature = inspect.signature(command)
    own = [parameter for name, parameter in signature.parameters.items() if name != "options"]
    flags = [_flag(name, str | None, *details) for name, details in _FLAGS.items()]
    flags.append(_flag("optimizer_option", list[str] | None, "NAME=VALUE", "A setting of the optimizer; repeatable."))

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        given = {flag.name: text for flag in flags if (text := arguments.pop(flag.name, None)) not in (None, [])}
        command(**arguments, options=parse_flags(given))

    parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in (*own, *flags)]
    vars(with_flags)["__signature__"] = signature.replace(parameters=parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags


def parse_flags(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: _value(text) if name in _NUMERIC else text for name, text in given.items()}
    if "optimizer_option" in options:
        options["optimizer_options"] = _pairs(options.pop("optimizer_option"), "--optimizer-option density=0.25")
    if text := options.get("parallel"):
        options["parallel"] = parse_parallel(text)
    return options


def parse_parallel(text: str) -> Any:
    return _pairs(text.split(","), "--parallel dp=2,pp=2") if "=" in text else _value(text)


def refuse_ranks(command: str, options: dict[str, Any]) -> None:
    if options.get("parallel") not in (None, 1):
        raise OptionError(f"`lazytrain {command}` runs on one rank. Leave out --parallel.")


def _flag(name: str, kind: Any, metavar: str, text: str) -> inspect.Parameter:
    option = typer.Option(metavar=metavar, help=text, rich_help_panel="Ranks" if name in _FOR_RANKS else "Planning")
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option])


def _pairs(items: list[str], example: str) -> dict[str, Any]:
    pairs = {}
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not (name and equals):
            raise OptionError(f"{item!r} has no {'value' if name else 'name'}. Write it as in `{example}`.")
        pairs[name.replace("-", "_")] = _value(text)
    return pairs


def _value(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return {"none": None, "true": True, "false": False}.get(text.lower(), text)
