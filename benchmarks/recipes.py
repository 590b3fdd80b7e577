"""Writes the table of docs/recipes.md from `lazytrain fit --quick`: `python -m benchmarks.recipes`."""

import io
import json
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from lazytrain import cli

PAGE = Path(__file__).parent.parent / "docs" / "recipes.md"
HEADER = "| Model | Method | GPU | RAM | Tokens/s | Scratch disk | Command |"
# What is left of the RAM for the system and for Python.
_RESERVE_GIB = 8


def _qwen3(hidden: int, intermediate: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "num_hidden_layers": layers, "head_dim": 128}
    return {"model_type": "qwen3", "num_attention_heads": heads, "num_key_value_heads": 8, **sizes, **more}


_MIXTURE = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
# Only their sizes matter, so nothing is downloaded.
CONFIGS = {
    "Qwen/Qwen3-1.7B": _qwen3(2048, 6144, 28, 16, tie_word_embeddings=True),
    "Qwen/Qwen3-8B": _qwen3(4096, 12288, 36, 32),
    "Qwen/Qwen3-14B": _qwen3(5120, 17408, 40, 40),
    "Qwen/Qwen3-32B": _qwen3(5120, 25600, 64, 64),
    "Qwen/Qwen3-30B-A3B": _qwen3(2048, 6144, 48, 32, num_key_value_heads=4, **_MIXTURE),
    "meta-llama/Llama-3.3-70B-Instruct": _qwen3(8192, 28672, 80, 64, model_type="llama", vocab_size=128256),
}
METHODS = {
    "all weights": "",
    "all weights, 8-bit AdamW": "--optimizer adamw8bit --precision bf16-lean",
    "LoRA": "--lora-rank 16",
    "LoRA with dropout": "--lora-rank 16 --lora-dropout 0.05",
    "QLoRA": "--lora-rank 16 --quantize nf4",
}


class Row(NamedTuple):
    model: str
    method: str
    gpu: str
    ram_gib: int
    batch_size: int = 8

    @property
    def flags(self) -> str:
        sizes = f"--batch-size {self.batch_size} --host-memory {self.ram_gib - _RESERVE_GIB}GiB"
        return f"{METHODS[self.method]} {sizes}".strip()

    @property
    def command(self) -> str:
        rate = " --lr 2e-4" * ("LoRA" in self.method)
        return f"lazytrain train {self.model} --data rows.jsonl -o tuned {self.flags}{rate}"


ROWS = (
    Row("Qwen/Qwen3-1.7B", "all weights", "rtx3060", 48, 32),
    Row("Qwen/Qwen3-8B", "QLoRA", "rtx3060", 32),
    Row("Qwen/Qwen3-8B", "QLoRA", "t4", 32),
    Row("Qwen/Qwen3-8B", "LoRA", "rtx4090", 64),
    Row("Qwen/Qwen3-8B", "LoRA with dropout", "rtx4090", 64, 128),
    Row("Qwen/Qwen3-8B", "all weights, 8-bit AdamW", "rtx4090", 64, 32),
    Row("Qwen/Qwen3-8B", "all weights", "rtx4090", 160, 32),
    Row("Qwen/Qwen3-32B", "QLoRA", "rtx4090", 64),
    Row("Qwen/Qwen3-30B-A3B", "QLoRA", "rtx4090", 64),
    Row("Qwen/Qwen3-30B-A3B", "QLoRA", "rtx4090", 64, 128),
    Row("Qwen/Qwen3-14B", "all weights", "a100-80gb", 256, 32),
    Row("meta-llama/Llama-3.3-70B-Instruct", "QLoRA", "h100", 128),
)


def line_of(row: Row) -> str:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        transformers.AutoConfig.for_model(**CONFIGS[row.model], dtype="bfloat16").save_pretrained(folder)
        sizes = ["--seq-len", "1024", "--hardware", row.gpu]
        cli.main(["fit", folder, *row.flags.split(), *sizes, "--quick", "--json"])
    facts = json.loads(printed.getvalue())
    if not facts["fits"]:
        raise SystemExit(f"{row}: {facts['reason']}")
    scratch = f"{facts['peak_bytes']['disk'] / 2**30:,.0f} GiB" if facts["peak_bytes"]["disk"] else "none"
    figures = (f"`{row.gpu}`", f"{row.ram_gib} GiB", f"{round(facts['tokens_per_second'], -1):,.0f}", scratch)
    return f"| {' | '.join((row.model.split('/')[1], row.method, *figures))} | `{row.command}` |"


def main() -> None:
    before, _, rest = PAGE.read_text().partition(HEADER)
    table = [HEADER, "|---|---|---|---:|---:|---:|---|", *map(line_of, ROWS)]
    PAGE.write_text(before + "\n".join(table) + rest[rest.index("\n\n") :])


if __name__ == "__main__":
    main()
