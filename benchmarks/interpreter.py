"""What the interpreter costs, and how a run grows with depth and with time: `python -m benchmarks.interpreter`."""

import statistics
import time
from collections import deque
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from torch import nn

import lazytrain
from benchmarks.jobs import model_folder
from lazytrain.runtime.distributed.collective_order import CollectiveOrder
from lazytrain.runtime.executor.backends.threads import ThreadBackend
from lazytrain.runtime.executor.interpreter import Interpreter
from lazytrain.system.pool import Pool
from lazytrain.system.sizes import MIB


class Stack(nn.Sequential):
    def __init__(self, depth: int) -> None:
        super().__init__(*(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)) for _ in range(depth)))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return super().forward(rows).sin().mean()


def empty_ops() -> None:
    """A real plan's ops, lanes and waits, with nothing to do in any of them."""
    batch = dict.fromkeys(("input_ids", "labels"), torch.zeros(4, 256, dtype=torch.long))
    with model_folder("llama-135m", weights=False) as folder:
        plan = lazytrain.compile(lazytrain.load(folder), batch, device="cpu", device_memory="768MiB", precision="fp32")
    body = plan.programs[0].body("step")
    tiers: Any = SimpleNamespace(transfer=lambda *_: 0, pool=Pool(0))
    optimizer: Any = SimpleNamespace(execute=lambda _: None, idle_transfers=lambda _: ())
    interpreter, samples = Interpreter("cpu", ThreadBackend(), tiers, optimizer, CollectiveOrder(plan), None), []
    for _ in range(20):
        started = time.perf_counter()
        deque(interpreter.run(body, lambda _: None), 0)
        samples.append(time.perf_counter() - started)
    seconds = statistics.median(samples)
    share = seconds / plan.step_seconds
    print(f"{len(body.ops)} empty ops: {1e6 * seconds / len(body.ops):.1f} µs each, {share:.2%} of the predicted step")


def resident_mebibytes() -> float:
    return psutil.Process().memory_info().rss / MIB


def growth(batch: dict[str, torch.Tensor], budget: str) -> None:
    """Two depths take their steps in turn. In a small budget, the deeper one has to move more for each layer."""
    with ExitStack() as stack:
        runs = {}
        for depth in (20, 200):
            model = Stack(depth)
            plan = lazytrain.compile(model, batch, device="cpu", state_home="disk", device_memory=budget)
            runs[depth] = stack.enter_context(lazytrain.runtime.execute(plan, model))
        turns = [[run.step(batch).seconds for run in runs.values()] for _ in range(32)][2:]
        for (depth, run), seconds in zip(runs.items(), zip(*turns, strict=True), strict=True):
            moves = len(run.last_body.moved_bytes) / depth
            print(
                f"{depth} layers in {budget}: {1e3 * statistics.median(seconds):.0f} ms, {moves:.1f} transfers a layer"
            )
    print(
        f"Ten times the layers take {statistics.median(deep / shallow for shallow, deep in turns):.1f} times the time."
    )


def endurance(batch: dict[str, torch.Tensor]) -> None:
    model = Stack(4)
    plan = lazytrain.compile(model, batch, device="cpu", state_home="disk", activations="recompute", micro_batches=2)
    with lazytrain.runtime.execute(plan, model) as run:
        marks = {}
        for step in range(1, 1001):
            run.step(batch)
            if step in (10, 100, 500, 1000):
                marks[step] = resident_mebibytes()
    print("Resident memory:", ", ".join(f"{size:.1f} MiB after {step} steps" for step, size in marks.items()))


if __name__ == "__main__":
    rows = {"rows": torch.randn(128, 256)}
    growth(rows, "72MiB")
    growth(rows, "256MiB")
    endurance(rows)
    empty_ops()
