"""The planner at the LazyTrain paper's scale. No GPU and no weights are needed, and every step time is modelled.

python -m benchmarks.planner tables     the paper's H800 and RTX 3090 tables beside ours
python -m benchmarks.planner compile    time and memory of the whole `compile` command, 64 to 640 layers and GPT-OSS
python -m benchmarks.planner budgets    whether a larger budget ever gives a slower plan
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from transformers import GptOssConfig, PreTrainedConfig, Qwen2Config, Qwen3Config

import lazytrain
from lazytrain.compiler.api import Compiler
from lazytrain.compiler.planner.largest_batch import MOST_ROWS, largest_batch
from lazytrain.ir.verify import verify
from lazytrain.ir.wording import table
from lazytrain.system.sizes import format_size

SEQ_LEN = 1024
POLICIES = ("megatrain", "paper", "optimal")
# From arXiv 2608.11919, as MegaTrain and then LazyTrain: TFLOPS on the H800, and the largest batch on the RTX 3090.
H800_PUBLISHED = {
    ("3B", 192): (142.80, 176.42),
    ("7B", 144): (161.35, 199.84),
    ("14B", 96): (171.92, 212.34),
    ("27B", 72): (176.90, 219.95),
    ("27B", 16): None,
}
RTX3090_PUBLISHED = {"3B": (7, 8), "7B": (5, 6), "14B": (3, 4), "27B": (1, 2)}


def qwen2(
    hidden: int, intermediate: int, layers: int, heads: int, key_value_heads: int, vocabulary: int, **others: Any
) -> Qwen2Config:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": key_value_heads, "vocab_size": vocabulary}
    return Qwen2Config(**sizes, **others, dtype="bfloat16", architectures=["Qwen2ForCausalLM"])


def dense_27b(layers: int = 64) -> Qwen3Config:
    """A dense stand-in with the sizes of the paper's 27B. It has 24.4B parameters."""
    sizes = {"hidden_size": 5120, "intermediate_size": 17408, "vocab_size": 248320, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256}
    return Qwen3Config(**sizes, dtype="bfloat16", architectures=["Qwen3ForCausalLM"])


CONFIGS = {
    "3B": qwen2(2048, 11008, 36, 16, 2, 151936, tie_word_embeddings=True),
    "7B": qwen2(3584, 18944, 28, 28, 4, 152064),
    "14B": qwen2(5120, 13824, 48, 40, 8, 152064),
    "27B": dense_27b(),
}


def compiler_for(config: PreTrainedConfig, rows: int) -> Compiler:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        model = lazytrain.load(folder)
    tokens = torch.zeros(rows, SEQ_LEN, dtype=torch.long)
    return Compiler(model, {"input_ids": tokens, "labels": tokens})


def plans_of(compiler: Compiler, **options: Any) -> list[lazytrain.Plan]:
    plans = [compiler.plan({"precision": "bf16-lean", "policy": policy, **options}) for policy in POLICIES]
    for plan in plans:
        verify(plan)
    return plans


def timing_cells(plans: list[lazytrain.Plan]) -> list[str]:
    megatrain, paper, ours = (plan.step_seconds for plan in plans)
    seconds = [f"{value:.2f}" for value in (megatrain, paper, ours)]
    return [*seconds, f"{megatrain / ours:.3f}", f"{paper / ours:.3f}", f"{plans[-1].solver.gap or 0:.2%}"]


TIMING_HEADS = ["megatrain s", "paper s", "ours s", "x megatrain", "x paper", "gap"]


def h800_table() -> list[list[str]]:
    rows = [["H800", "batch", "published TFLOPS", "modelled TFLOPS", *TIMING_HEADS]]
    for (name, batch), published in H800_PUBLISHED.items():
        plans = plans_of(compiler_for(CONFIGS[name], batch), hardware="h800")
        flops = 6 * sum(parameter.numel for parameter in plans[0].parameters) * batch * SEQ_LEN
        modelled = " / ".join(f"{flops / plan.step_seconds / 1e12:.0f}" for plan in plans)
        known = " / ".join(f"{figure:.0f}" for figure in published) if published else "-"
        rows.append([name, str(batch), known, modelled, *timing_cells(plans)])
    return rows


def rtx3090_table() -> list[list[str]]:
    """The baselines' largest batches are whole, as in the paper. Step times are at the batch that the paper reached."""
    rows = [["RTX 3090", "published largest", "modelled largest", "batch", *TIMING_HEADS]]
    machine = {"hardware": "rtx3090", "host_memory": "400GB", "precision": "bf16-lean"}
    for name, published in RTX3090_PUBLISHED.items():
        compiler = compiler_for(CONFIGS[name], published[1])
        pins = [{"policy": policy, "micro_batches": 1} for policy in POLICIES[:2]] + [{}]
        requests = [compiler.request(machine | pin) for pin in pins]
        sizes = [largest_batch(compiler.traces(request), request, finer_cuts=False) for request in requests]
        largest = " / ".join(f"{size}{'+' * (size == MOST_ROWS)}" for size in sizes)
        known = " / ".join(map(str, published))
        rows.append([name, known, largest, str(published[1]), *timing_cells(plans_of(compiler, **machine))])
    return rows


def print_tables() -> None:
    print("Published figures are MegaTrain / LazyTrain. All others are modelled, as megatrain / paper / ours.")
    for make in (h800_table, rtx3090_table):
        print("", *table(make()), sep="\n", flush=True)


def compile_row(name: str, config: PreTrainedConfig, batch: int, host_memory: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        path = Path(folder) / "plan.ltp"
        command = [sys.executable, "-m", "lazytrain", "compile", folder, "-o", path, "--hardware", "h800"]
        command += ["--precision", "bf16-lean", "--host-memory", host_memory]
        command += ["--batch-size", str(batch), "--seq-len", str(SEQ_LEN)]
        started = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        wall = time.perf_counter() - started
        if status:
            sys.exit(f"Compiling {name} failed.")
        plan = lazytrain.Plan.load(path)
    cost = [f"{wall:.0f}", f"{usage.ru_utime + usage.ru_stime:.0f}", format_size(usage.ru_maxrss * 1024)]
    peaks = [format_size(nbytes) for nbytes in plan.peak_bytes.values()]
    return [name, str(batch), *cost, f"{plan.solver.gap:.2%}", f"{plan.step_seconds:.2f}", *peaks]


def print_compile_costs() -> None:
    cases = [("27B", dense_27b(), batch, "400GB") for batch in (72, 16)]
    cases += [(f"{layers} layers", dense_27b(layers), 16, f"{layers * 400 // 64}GB") for layers in (200, 640)]
    cases += [("GPT-OSS-120B", GptOssConfig(dtype="bfloat16", architectures=["GptOssForCausalLM"]), 16, "360GB")]
    heads = ["H800", "batch", "wall s", "CPU s", "memory", "gap", "modelled step s", "device", "host", "disk"]
    print(*table([heads, *(compile_row(*case) for case in cases)]), sep="\n")


def print_budget_sweeps() -> None:
    sweeps = [
        ("3B", 8, "rtx4090", "device_memory", (3, 4, 5, 6, 8, 10, 12, 16, 20, 22)),
        ("3B", 8, "rtx4090", "host_memory", (2, 4, 8, 16, 24, 32, 48, 64, 112)),
        ("7B", 64, "h100", "device_memory", (8, 12, 16, 24, 32, 40, 56, 76)),
        ("7B", 64, "rtx4090", "host_memory", (8, 16, 32, 64, 96, 128, 200)),
    ]
    for name, batch, hardware, budget, sizes in sweeps:
        compiler = compiler_for(CONFIGS[name], batch)
        seconds = [compiler.plan({"hardware": hardware, budget: f"{size}GiB"}).step_seconds for size in sizes]
        worst = max(each / best for each, best in zip(seconds, accumulate(seconds, min), strict=True))
        steps = ", ".join(f"{size} GiB {each:.2f} s" for size, each in zip(sizes, seconds, strict=True))
        print(f"{name} on {hardware}, {budget}: {steps}. At most {worst - 1:.1%} slower than in less.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = {"tables": print_tables, "compile": print_compile_costs, "budgets": print_budget_sweeps}
    parser.add_argument("what", choices=commands, nargs="?", default="tables")
    commands[parser.parse_args().what]()
