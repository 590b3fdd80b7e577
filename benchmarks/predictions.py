"""What plans predict against what is measured, over real models: `python -m benchmarks.predictions [NUMBER ...]`.

A shared machine's speed wanders from second to second. So it is profiled afresh before every few runs, and the
profile's matmuls are timed again between the steps. `Interleaved` is the prediction with all but the disk's ops at the
speed that those then had.
"""

import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.jobs import SMOLLM2, Job, run_together
from benchmarks.tables import print_header, print_row
from lazytrain import Plan
from lazytrain.compiler.cost.hardware import kernels, measured
from lazytrain.ir.plan import bodies_of_step
from lazytrain.ir.simulate import simulate
from lazytrain.system.machine import default_scratch
from lazytrain.system.pool import Pool
from lazytrain.system.sizes import MIB

_GPT2, _T5, _WHISPER = "distilbert/distilgpt2", "google-t5/t5-small", "openai/whisper-tiny"
_VIT, _RESNET = "google/vit-base-patch16-224", "microsoft/resnet-50"

# Model, rows, length, device budget and host budget.
MIXES = [
    (SMOLLM2, 1, 128, "400MiB", None),
    (SMOLLM2, 2, 256, "512MiB", None),
    (SMOLLM2, 4, 256, "768MiB", None),
    (SMOLLM2, 2, 128, "512MiB", "1GiB"),
    (SMOLLM2, 1, 256, "4GiB", None),
    (_GPT2, 2, 128, "512MiB", None),
    (_GPT2, 1, 512, "1GiB", None),
    (_T5, 4, 64, "300MiB", None),
    (_T5, 2, 128, "2GiB", None),
    (_VIT, 2, None, "256MiB", None),
    (_RESNET, 4, None, "320MiB", None),
    (_WHISPER, 1, 32, "400MiB", None),
]
_BF16, _LORA, _DROPOUT = {"precision": "bf16"}, {"lora": {"rank": 16}}, {"lora": {"rank": 16, "dropout": 0.05}}
# The same, with what differs from full training in fp32. DistilGPT2 and T5 have dropout of their own.
OTHER_MIXES = [
    (SMOLLM2, 1, 128, "400MiB", None, _BF16),
    (SMOLLM2, 4, 256, "768MiB", None, _BF16),
    (SMOLLM2, 1, 1024, "4GiB", None, _BF16),
    (SMOLLM2, 2, 256, "512MiB", None, _LORA),
    (SMOLLM2, 2, 256, "1GiB", None, _LORA | _BF16),
    (SMOLLM2, 2, 128, "512MiB", None, _DROPOUT),
    (SMOLLM2, 2, 256, "768MiB", None, _DROPOUT | _BF16),
    (_GPT2, 1, 512, "1GiB", None, _BF16),
    (_T5, 4, 64, "300MiB", None, _BF16),
    (_VIT, 2, None, "256MiB", None, _BF16),
    (_RESNET, 4, None, "320MiB", None, _BF16),
    (_WHISPER, 1, 32, "400MiB", None, _BF16),
]
_RUNS_PER_PROFILE, _STEPS, _MATMUL_SECONDS = 6, 4, 0.5


def seconds_when_slower(plan: Plan, slowdown: float) -> float:
    def seconds(kind: str) -> float:
        ops = plan.programs[0].body(kind).ops
        slowed = [op if op.lane == "disk" else op.model_copy(update={"seconds": op.seconds * slowdown}) for op in ops]
        return simulate(slowed, "cpu").seconds

    return sum(count * seconds(kind) for kind, count in bodies_of_step(plan.num_passes).items())


def interleaved(job: Job) -> tuple[dict, float, float]:
    """A job's result, and the mean of its steps as predicted beside the matmuls and as measured."""
    matmuls, samples = kernels.reference_matmuls(), []

    def time_matmuls() -> None:
        started, count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < _MATMUL_SECONDS:
            matmuls()
            count += 1
        samples.append(seconds / count)

    result, plan = run_together({"": job}, time_matmuls)[""], Plan.load(job.plan_file)
    usual = kernels.reference_seconds(plan.hardware)
    predictions = [seconds_when_slower(plan, (a + b) / 2 / usual) for a, b in itertools.pairwise(samples)]
    # The first two steps touch the memory of the gradients and of the optimizer for the first time.
    return result, statistics.mean(predictions[2:]), statistics.mean(result["seconds"][2:])


def main(folder: Path, numbers: list[int]) -> int:
    steps = ("Predicted step, s", "Interleaved", "Measured")
    print_header("Model", "Batch", "Kind", "Budget, MiB", "Predicted peak", "Measured", *steps)
    mixes, profile = [(*mix, {}) for mix in MIXES] + OTHER_MIXES, folder / "profile.json"
    time_errors, peak_errors, num_over = {"Interleaved": [], "From the profile alone": []}, [], 0
    for index, (model, rows, length, device, host, more) in enumerate([mixes[n] for n in numbers] or mixes):
        if index % _RUNS_PER_PROFILE == 0:
            measured("cpu", default_scratch()).save(profile)
        options = {"device_memory": device, "host_memory": host or 0, "hardware": str(profile)}
        job = Job("lazytrain", model, rows, length, _STEPS, options=options, plan_file=str(folder / "plan.ltp"), **more)
        result, beside, seconds = interleaved(job)
        budget, predicted = (result[key]["device"] + result[key]["host"] for key in ("budgets", "predicted_bytes"))
        # peft's own adapters are a part of the model, which no budget covers.
        peak = result["peak_bytes"] - result["idle_bytes"] - result["adapter_bytes"]
        num_over += peak > budget
        peak_errors.append(abs(predicted / peak - 1))
        times = (result["predicted_seconds"], beside, seconds)
        time_errors["Interleaved"].append(beside / seconds - 1)
        time_errors["From the profile alone"].append(result["predicted_seconds"] / seconds - 1)
        budgets = " + ".join(f"{size // MIB:,}" for tier in ("device", "host") if (size := result["budgets"][tier]))
        kind = job.precision + ", LoRA" * bool(job.lora) + " with dropout" * ("dropout" in job.lora)
        cells = [model.partition("/")[2], f"{rows} × {length}" if length else rows, kind, budgets]
        print_row(*cells, f"{predicted / MIB:,.0f}", f"{peak / MIB:,.0f}", *(f"{each:.2f}" for each in times))
    print(f"\n{num_over} over budget. Peaks are off by at most {max(peak_errors):.1%}.")
    for name, errors in time_errors.items():
        median, most, bias = statistics.median(map(abs, errors)), max(map(abs, errors)), statistics.median(errors)
        print(f"{name}, steps are off by {median:.1%} at the median and {most:.1%} at most. The bias is {bias:+.1%}.")
    return int(num_over > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, Pool(64 * MIB).used():
        sys.exit(main(Path(name), list(map(int, sys.argv[1:]))))
