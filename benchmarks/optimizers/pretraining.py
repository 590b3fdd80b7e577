"""Pretrains a very small Llama on the bytes of a text, with each optimizer.

    python -m benchmarks.optimizers.pretraining FILE

The last tenth of the text is held out. Its first half chooses the rate, on seed 0, and its second half is reported.
"""

import argparse
import functools
import math
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaForCausalLM

import lazytrain
from benchmarks.optimizers.common import llama, num_parameters, state_bytes
from benchmarks.tables import print_header, print_row

CONFIG, ROWS, LENGTH = llama(64, 176, 4), 8, 64
RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0, 3.0)
GAP = {"update_gap": 15}
# The optimizer, its options, and the rate that the search starts from. Without one, it keeps the rate of the row above.
CONTESTANTS: list[tuple[str, dict[str, Any], float | None]] = [
    ("adamw", {}, 3e-3),
    ("hybrid8bit", {"share": 0.02}, None),
    ("hybrid8bit", {"share": 1.0}, None),
    ("adamw8bit", {}, 3e-3),
    ("adafactor", {}, 0.1),
    ("galore", GAP | {"rank": 16}, 1e-2),
    ("badam", {"update_gap": 10}, 3e-3),
    ("sgd", {}, 0.3),
    ("frugal", GAP, 3e-3),
    *(("frugal", GAP | {"projection": name}, None) for name in ("columns", "randk", "random", "svd")),
    *(("frugal", GAP | {"order": name}, None) for name in ("gradient_norm", "fisher")),
    ("frugal", GAP | {"final_density": 0.0, "density_steps": 120}, None),
    ("frugal", GAP | {"density": 0.0}, None),
]


def as_batch(rows: Tensor) -> dict[str, Tensor]:
    return {"input_ids": rows, "labels": rows}


def train(plan: lazytrain.Plan, text: Tensor, num_steps: int, rate: float, seed: int) -> list[float]:
    """The loss on each half of the held-out text, after a warm-up and a cosine decay."""
    generator, split = torch.manual_seed(seed), len(text) * 9 // 10
    windows = text[:split].unfold(0, LENGTH, 1)
    with lazytrain.runtime.execute(plan, LlamaForCausalLM(CONFIG), weight_decay=0.0) as run:
        for step in range(num_steps):
            share = min((step + 1) / (num_steps / 10), 0.55 + 0.45 * math.cos(math.pi * step / num_steps))
            run.step(as_batch(windows[torch.randint(len(windows), (ROWS,), generator=generator)]), rate * share)
        halves = (half.unfold(0, LENGTH, LENGTH).split(ROWS)[:-1] for half in text[split:].chunk(2))
        return [statistics.fmean(run.evaluate(as_batch(rows)) for rows in half) for half in halves]


def best_rate(loss: Callable[[float], float], rate: float) -> float:
    """Walks downhill until both neighbours are worse."""
    place = RATES.index(rate)
    best = min(
        RATES[max(place - 1, 0) : place + 2], key=lambda near: math.inf if math.isnan(loss(near)) else loss(near)
    )
    return rate if best == rate else best_rate(loss, best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=120)
    arguments = parser.parse_args()
    text, rate = torch.tensor(list(arguments.file.read_bytes())), 0.0
    example = as_batch(text[: ROWS * LENGTH].view(ROWS, LENGTH))
    print_header("Optimizer", "Options", "Rate", "Held-out loss", "State, bytes a parameter")
    for optimizer, options, first_rate in CONTESTANTS:
        plan = lazytrain.compile(LlamaForCausalLM(CONFIG), example, optimizer=optimizer, optimizer_options=options)
        losses = functools.cache(functools.partial(train, plan, text, arguments.steps))
        if first_rate:
            rate = best_rate(lambda near, losses=losses: losses(near, 0)[0], first_rate)
        found = [losses(rate, seed)[1] for seed in range(3)]
        said = ", ".join(f"{name}={value}" for name, value in options.items() if name != "update_gap")
        spread = f"{statistics.fmean(found):.3f} ± {statistics.stdev(found):.3f}"
        print_row(optimizer, said, rate, spread, f"{state_bytes(plan) / num_parameters(plan):.2f}")


if __name__ == "__main__":
    main()
