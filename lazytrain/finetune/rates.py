"""The learning rate of each step."""

import math
from collections.abc import Callable

from lazytrain.finetune.recipe import Recipe, Schedule

# The share of the full rate, given the share of the steps after the warm-up that are done.
_DECAYS: dict[Schedule, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: 0.5 * (1.0 + math.cos(math.pi * done)),
}


def rate(recipe: Recipe, step: int, num_steps: int) -> float:
    """Steps count from 1. No step has the rate 0, which would waste its batch."""
    warmup = math.ceil(round(recipe.warmup * num_steps, 6) if recipe.warmup < 1 else recipe.warmup)
    if step <= warmup:
        return recipe.lr * (step / warmup)
    return recipe.lr * _DECAYS[recipe.schedule]((step - 1 - warmup) / (num_steps - warmup))
