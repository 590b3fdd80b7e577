"""`fit`, `compile` and `ir show` for many GPUs, from a config alone: `python -m benchmarks.layouts`.

The step times are modelled. The commands' times are measured.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import LlamaConfig

import lazytrain
from benchmarks.tables import print_header, print_row
from lazytrain.ir.text import ranks_words

# Layers, width, MLP width and heads, as in Llama 3.
SIZES = {"70B": (80, 8192, 28672, 64), "405B": (126, 16384, 53248, 128)}
CASES = [("70B", "8", 32), ("70B", "dp=2,pp=2,tp=2", 32), ("405B", "512", 512), ("405B", "dp=8,pp=8,tp=8", 512)]
SEQ_LEN = 4096


def timed(*arguments: object) -> tuple[str, str]:
    started = time.perf_counter()
    output = subprocess.run(
        [sys.executable, "-m", "lazytrain", *map(str, arguments)], check=True, stdout=subprocess.PIPE
    )
    return f"{time.perf_counter() - started:.0f}", output.stdout.decode()


def main() -> None:
    print_header(
        "Model", "`--parallel`", "Batch", "Layout", "Modelled step, s", "`fit`, s", "`compile`, s", "`ir show`, s"
    )
    for name, parallel, rows in CASES:
        keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
        config = dict(zip(keys, SIZES[name], strict=True)) | {"vocab_size": 128256, "num_key_value_heads": 8}
        with tempfile.TemporaryDirectory() as folder:
            LlamaConfig(
                **config, max_position_embeddings=SEQ_LEN, dtype="bfloat16", architectures=["LlamaForCausalLM"]
            ).save_pretrained(folder)
            flags = ["--hardware", "h100", "--parallel", parallel, "--batch-size", rows, "--seq-len", SEQ_LEN]
            fit, facts = timed("fit", folder, *flags, "--json")
            compiling, _ = timed("compile", folder, *flags, "-o", path := Path(folder, "plan.ltp"))
            showing, _ = timed("ir", "show", path)
            layout = ranks_words(lazytrain.Plan.load(path).options).partition(": ")[2]
        print_row(name, parallel, rows, layout, f"{json.loads(facts)['step_seconds']:.1f}", fit, compiling, showing)


if __name__ == "__main__":
    main()
