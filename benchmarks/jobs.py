"""A measurement as data, and running one in a process of its own."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAITING = "waiting for a turn"
_ROOT = Path(__file__).parent.parent

# Llamas that need no download: layers, width, MLP width, heads, key-value heads, vocabulary, and whether tied.
SHAPES = {
    "llama-tiny": (4, 128, 256, 4, 2, 4096, True),
    "llama-deep": (48, 512, 1408, 8, 8, 1024, False),
    "llama-135m": (30, 576, 1536, 9, 3, 49152, True),
    "llama-1.1b": (22, 2048, 5632, 32, 4, 32000, False),
    "llama-3b": (28, 3072, 8192, 24, 8, 128256, True),
}


@dataclass(frozen=True)
class Job:
    contestant: str  # a key of contestants.CONTESTANTS
    model: str  # a hub name or a folder
    batch_size: int
    seq_len: int | None
    steps: int = 3  # timed, after one that is not
    device: str = "cpu"
    precision: str = "fp32"
    init: str = "pretrained"
    options: dict[str, Any] = field(default_factory=dict)  # for lazytrain.compile
    lora: dict[str, Any] = field(default_factory=dict)  # the rank and dropout of adapters, which only we take
    ranks: int = 1
    plan_file: str = ""  # where to save our plan
    waits: bool = False  # for a line of input before each step


class Failed(Exception):
    pass


def run_job(job: Job) -> dict[str, Any]:
    result = subprocess.run(_command(job), capture_output=True, text=True, cwd=_ROOT, check=False)
    if result.returncode:
        raise Failed("\n".join(result.stderr.strip().splitlines()[-3:]) or f"exit code {result.returncode}")
    return json.loads(next(line for line in reversed(result.stdout.splitlines()) if line.startswith('{"')))


def run_together(jobs: dict[str, Job], between: Callable[[], None] = lambda: None) -> dict[str, dict[str, Any]]:
    return take_turns({name: _command(replace(job, waits=True)) for name, job in jobs.items()}, between)


def take_turns(commands: dict[str, list[str]], between: Callable[[], None] = lambda: None) -> dict[str, dict[str, Any]]:
    """All stay open and take one step each in turn, so that even a short disturbance reaches them alike.

    A command prints `WAITING` and reads a line before each step, and prints its result as JSON. `between` is called
    before each round of steps, and after the last.
    """

    def advance(name: str) -> str:
        lines = (line for line in processes[name].stdout if line.startswith(('{"', WAITING)))
        if (line := next(lines, None)) is None:
            raise Failed(f"{name} exited with {processes[name].wait()}")
        return line

    processes, lines = {}, {}
    with ExitStack() as stack:
        for name, command in commands.items():
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            processes[name] = stack.enter_context(subprocess.Popen(command, cwd=_ROOT, **pipes))
            stack.callback(processes[name].kill)
            lines[name] = advance(name)
        while waiting := [name for name, line in lines.items() if line.startswith(WAITING)]:
            between()
            for name in waiting:
                print(file=processes[name].stdin, flush=True)
                lines[name] = advance(name)
    between()
    return {name: json.loads(line) for name, line in lines.items()}


def _command(job: Job) -> list[str]:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(job.ranks)] if job.ranks > 1 else []
    return [sys.executable, *torchrun, "-m", "benchmarks.measure", json.dumps(asdict(job))]


@contextmanager
def model_folder(model: str, *, weights: bool) -> Iterator[str]:
    """A name in `SHAPES` as a temporary folder, with random weights if asked for. Any other name is left alone."""
    if model not in SHAPES:
        yield str(Path(model).resolve()) if Path(model).exists() else model
        return
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
    config = dict(zip((*keys, "vocab_size", "tie_word_embeddings"), SHAPES[model], strict=True))
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": "llama", **config}))
        if weights:
            import torch
            from transformers import AutoConfig, AutoModelForCausalLM

            torch.manual_seed(0)
            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).save_pretrained(folder)
        yield folder
