"""The options of a training run: from the command line, a config file, or the run that is being resumed."""

import difflib
import json
import math
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lazytrain.errors import OptionError
from lazytrain.ir.options import Options

Schedule = Literal["constant", "linear", "cosine"]
_Positive = Annotated[int, Field(ge=1)]
_Amount = Annotated[float, Field(ge=0)]
_Beta = Annotated[float, Field(ge=0, lt=1)]

COMPILE_OPTIONS = {*Options.model_fields, "hardware", "tp_plan"}
# Two ways of saying one thing. Whichever is said later replaces the other.
_RIVALS = (({"steps"}, {"epochs"}), ({"held_out"}, {"eval_data"}), ({"plan"}, COMPILE_OPTIONS))


class Recipe(BaseModel):
    """docs/training.md says what each field means."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str
    data: str
    init: Literal["pretrained", "random"] = "pretrained"
    field: tuple[str, ...] = ()
    pack: bool = False
    seq_len: Annotated[int, Field(ge=2)] | None = None
    batch_size: _Positive | None = None
    seed: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    steps: _Positive | None = None
    epochs: Annotated[float, Field(gt=0)] | None = None
    lr: _Amount = 1e-5
    schedule: Schedule = "constant"
    warmup: _Amount = 0
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    eps: _Amount = 1e-8
    weight_decay: _Amount = 0.01
    lora_rank: _Positive | None = None
    lora_alpha: Annotated[float, Field(gt=0)] | None = None
    merge: bool = False
    held_out: _Amount = 0
    eval_data: str | None = None
    eval_every: _Positive | None = None
    save_every: Annotated[int, Field(ge=0)] | None = None
    keep: _Positive = 3
    tensorboard: bool = False
    scratch: Path | None = None
    plan: Path | None = None
    replan: bool = True
    compile_options: dict[str, Any] = {}

    def num_steps(self, steps_per_epoch: int) -> int:
        # Rounded first, since 0.1 * 30 is a little over 3.
        return self.steps or max(1, math.ceil(round((self.epochs or 1) * steps_per_epoch, 6)))

    def as_options(self) -> dict[str, Any]:
        """Flat, as in a config file."""
        return self.model_dump(mode="json", exclude={"compile_options"}) | self.compile_options


def make_recipe(*layers: Mapping[str, Any]) -> Recipe:
    """Each layer is a flat mapping of options, and overrides those before it."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for first, second in _RIVALS:
            said = [sorted(name for name in side if _is_said(name, layer)) for side in (first, second)]
            if all(said):
                raise OptionError(f"{flag(said[0][0])} and {flag(said[1][0])} cannot be used together. Leave one out.")
            replaced = second if said[0] else first if said[1] else set()
            merged = {name: value for name, value in merged.items() if name not in replaced}
        merged |= layer
    own = {name: value for name, value in merged.items() if name not in COMPILE_OPTIONS}
    for name in ("model", "data", "eval_data", "plan", "scratch"):
        if isinstance(own.get(name), str | Path) and own[name]:
            path = Path(os.path.expanduser(own[name]))  # no shell has done that for a config file
            # Absolute, so that the run can be resumed from any folder. What does not exist may be a hub name.
            if name == "scratch" or path.exists():
                own[name] = str(path.resolve())
    compile_options = {name: value for name, value in merged.items() if name in COMPILE_OPTIONS}
    try:
        recipe = Recipe(**own, compile_options=compile_options)
    except ValidationError as error:
        problem = error.errors()[0]
        name = flag(str(problem["loc"][0]))
        if problem["type"] == "missing" and len(problem["loc"]) == 1:
            raise OptionError(f"{name} is missing. Write `lazytrain train MODEL --data FILE -o DIR`.") from None
        raise OptionError(f"{name} cannot be {problem['input']!r}. {problem['msg']}.") from None
    if not recipe.lora_rank and (recipe.lora_alpha or recipe.merge):
        raise OptionError(f"{'--merge' if recipe.merge else '--lora-alpha'} is for LoRA. Give --lora-rank too.")
    if recipe.lora_rank and recipe.init == "random":
        raise OptionError("--lora-rank would freeze the random weights of --init random. Leave one out.")
    return recipe


def read_config(path: Path) -> dict[str, Any]:
    """Options from TOML, JSON or YAML, named as the flags are. The `run.json` of an earlier run will do."""
    import yaml

    try:
        text = path.read_text(encoding="utf-8-sig")
        parse: Any = {".toml": tomllib.loads, ".json": json.loads}.get(path.suffix.lower(), _parse_yaml)
        content = parse(text)
    except OSError as error:
        raise OptionError(f"Cannot read the config file {path}: {error.strerror}. Check its name.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise OptionError(
            f"The config file {path} cannot be parsed: {' '.join(str(error).split())}. Mend it."
        ) from None
    if isinstance(content, dict) and "format_version" in content:
        content = content.get("options")
    if not isinstance(content, dict):
        raise OptionError(f"The config file {path} holds no options. Write one a line, as in `batch-size: 8`.")
    options = {str(name).lstrip("-").replace("-", "_"): value for name, value in content.items()}
    if "optimizer_option" in options:
        options["optimizer_options"] = options.pop("optimizer_option")
    known = (Recipe.model_fields.keys() - {"compile_options"}) | COMPILE_OPTIONS
    for name in sorted(options.keys() - known):
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else "Remove it, or give it on the command line."
        raise OptionError(f"The config file {path} has the unknown option {name}. {hint}")
    if not isinstance(options.get("optimizer_options") or {}, dict):
        raise OptionError(
            f"In {path}, write the optimizer's options as a table: `optimizer-option: {{density: 0.25}}`."
        )
    # These two are written as on the command line.
    if isinstance(options.get("field"), str):
        options["field"] = [options["field"]]
    if options.get("max_grad_norm") == "none":
        options["max_grad_norm"] = None
    return options


def _parse_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """PyYAML takes a number such as 1e-5, with no point, for text."""

    Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
    return yaml.load(text, Loader)


def _is_said(name: str, layer: Mapping[str, Any]) -> bool:
    # A record lists the recipe's own options even where they were left unset.
    return name in layer if name in COMPILE_OPTIONS else bool(layer.get(name))


def flag(name: str) -> str:
    return "MODEL" if name == "model" else f"--{name.replace('_', '-')}"
