"""Times TRL's SFT and DPO trainers wrapped and unwrapped, and measures the memory that each adds.

    python -m benchmarks.trainers gsm8k_train.jsonl

The rows need `question` and `answer`. DPO's rejected answer is that of the next row. Each trainer runs in a process of
its own, and the two take steps in turn, so that a busy machine slows both.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from benchmarks.jobs import WAITING, take_turns
from benchmarks.tables import print_header, print_row
from lazytrain.system.sizes import MIB


def measure(kind: str, wrapped: bool, arguments: argparse.Namespace) -> dict[str, Any]:
    """The seconds of each step, the peak above idle in MiB, and the losses."""
    import datasets
    import transformers
    import trl

    import lazytrain

    rows = [json.loads(line) for line in arguments.data.read_text().splitlines()[:64]]
    answers = [{"prompt": row["question"], "completion": f" {row['answer']}"} for row in rows]
    pairs = [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
        for row, other in itertools.pairwise(answers)
    ]
    dataset, seconds = datasets.Dataset.from_list(answers if kind == "SFT" else pairs), list[float]()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            input(f"\n{WAITING}\n")
            self.started = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            seconds.append(time.perf_counter() - self.started)

    cls = getattr(trl, f"{kind}Trainer")
    cls = lazytrain.wrap_trainer(cls, device_memory=arguments.budget) if wrapped else cls
    # Idle is a process that has its imports and its tokenizer, and has taken one tiny step.
    tokenizer, tiny = transformers.AutoTokenizer.from_pretrained(arguments.model), torch.nn.Linear(8, 8)
    transformers.AutoModelForCausalLM._model_mapping[type(transformers.AutoConfig.from_pretrained(arguments.model))]
    tiny(torch.ones(8)).sum().backward()
    torch.optim.AdamW(tiny.parameters()).step()
    idle_bytes = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{kind}Config")(
            folder,
            use_cpu=True,
            bf16=False,
            max_steps=arguments.steps + 1,
            per_device_train_batch_size=4 if kind == "SFT" else arguments.pairs,
            gradient_accumulation_steps=arguments.accumulation,
            max_length=arguments.length,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = cls(
            arguments.model, args=config, train_dataset=dataset, processing_class=tokenizer, callbacks=[Clock()]
        )
        trainer.train()
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    losses = [log["loss"] for log in trainer.state.log_history if "loss" in log]
    return {"seconds": seconds, "peak": (int(peak.split()[1]) * 1024 - idle_bytes) / MIB, "losses": losses}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="1GiB")
    parser.add_argument("--only", nargs="+", default=["SFT", "DPO"])
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--pairs", type=int, default=1, help="in each of DPO's micro-batches")
    parser.add_argument("--accumulation", type=int, default=2)
    parser.add_argument("--contestant", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contestant:
        print(json.dumps(measure(arguments.contestant[0], arguments.contestant[1] == "wrapped", arguments)))
        return
    print_header("Trainer", "Step, s", "Unwrapped, s", "Ratio", "Peak, MiB", "Unwrapped, MiB", "Largest gap in loss")
    for kind in arguments.only:
        command = [sys.executable, "-m", "benchmarks.trainers", *sys.argv[1:], "--contestant", kind]
        ours, theirs = take_turns({name: [*command, name] for name in ("wrapped", "unwrapped")}).values()
        turns = list(zip(ours["seconds"], theirs["seconds"], strict=True))[1:]  # the first one compiles
        print(f"{kind}: {', '.join(f'{a:.1f} against {b:.1f}' for a, b in turns)} s", file=sys.stderr)
        step, plain = map(statistics.mean, zip(*turns, strict=True))
        gap = max(abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True))
        peaks = (f"{each['peak']:.0f}" for each in (ours, theirs))
        print_row(kind, f"{step:.1f}", f"{plain:.1f}", f"{step / plain:.2f}", *peaks, f"{gap:.0e}")


if __name__ == "__main__":
    main()
