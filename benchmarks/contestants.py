"""Each contestant opens a model and yields a function that takes one AdamW step, clipped to norm 1."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import distributed
from transformers import AutoModelForCausalLM

import lazytrain
from benchmarks.jobs import Job
from lazytrain.distributed.world import select_gpu
from lazytrain.models.lora import with_lora
from lazytrain.system.machine import default_scratch

Batch = dict[str, torch.Tensor]
Step = Callable[[Batch], float]
LR = 1e-5


def _pretrained(job: Job) -> Any:
    return AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32).train()


def _on(device: str, batch: Batch) -> Batch:
    return {key: value.to(device) for key, value in batch.items()}


def _torch_step(job: Job, model: Any) -> Callable[[Batch], torch.Tensor]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, fused=True)

    def step(batch: Batch) -> torch.Tensor:
        with torch.autocast(job.device, torch.bfloat16, enabled=job.precision == "bf16"):
            loss = model(**_on(job.device, batch), use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


@contextmanager
def plain(job: Job, batch: Batch, facts: dict[str, Any], checkpointing: bool = False) -> Iterator[Step]:
    model = _pretrained(job).to(job.device)
    if checkpointing:
        model.gradient_checkpointing_enable()
    step = _torch_step(job, model)
    yield lambda batch: step(batch).item()


@contextmanager
def zero3(job: Job, batch: Batch, facts: dict[str, Any], tier: str) -> Iterator[Step]:
    """DeepSpeed ZeRO-3 on one rank, tuned for speed: it keeps and prefetches as many parameters as it likes."""
    os.environ.update(DS_ACCELERATOR=job.device, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    import deepspeed

    with TemporaryDirectory(dir=default_scratch()) as folder:
        backend = "nccl" if job.device == "cuda" else "gloo"
        torch.distributed.init_process_group(backend, init_method=f"file://{folder}/group", rank=0, world_size=1)
        model = _pretrained(job)
        largest = max(parameter.numel() for parameter in model.parameters())
        place = {"device": tier, "nvme_path": folder, "pin_memory": job.device == "cuda"}
        config = {
            "train_batch_size": job.batch_size,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": job.precision == "bf16"},
            "optimizer": {"type": "AdamW", "params": {"lr": LR, "weight_decay": 0.01}},
            "aio": {"block_size": 1 << 22, "queue_depth": 16},
            "zero_optimization": {
                "stage": 3,
                "offload_param": place | {"buffer_size": largest},
                "offload_optimizer": place,
                "sub_group_size": 1 << 25 if tier == "nvme" else 1 << 30,
                "reduce_bucket_size": largest,
                **job.options,
            },
        }
        engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

        def step(batch: Batch) -> float:
            loss = engine(**_on(job.device, batch), use_cache=False).loss
            engine.backward(loss)
            engine.step()
            return loss.item()

        yield step


@contextmanager
def data_parallel(job: Job, batch: Batch, facts: dict[str, Any], sharded: bool) -> Iterator[Step]:
    """torch's DDP, or FSDP2 with a unit for each block. No batch is padded, so the ranks' losses weigh the same."""
    from torch.distributed.fsdp import fully_shard

    select_gpu()
    distributed.init_process_group("cpu:gloo,cuda:nccl" if job.device == "cuda" else "gloo")
    model = _pretrained(job).to(job.device)
    if sharded:
        mesh = distributed.init_device_mesh(job.device, (job.ranks,))
        for unit in (*model.model.layers, model):
            fully_shard(unit, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    own_step = _torch_step(job, model)

    def step(batch: Batch) -> float:
        total = own_step({key: value.chunk(job.ranks)[distributed.get_rank()] for key, value in batch.items()})
        distributed.all_reduce(total)
        return total.item() / job.ranks

    yield step


@contextmanager
def planned(job: Job, batch: Batch, facts: dict[str, Any]) -> Iterator[Step]:
    model = lazytrain.load(job.model, init="random" if job.init == "random" else "pretrained")
    model = with_lora(model, **job.lora) if job.lora else model
    started = time.perf_counter()
    plan = lazytrain.compile(model, batch, device=job.device, precision=job.precision, **job.options)
    facts |= {"compile_seconds": time.perf_counter() - started, "predicted_seconds": plan.step_seconds}
    facts |= {"predicted_bytes": plan.peak_bytes, "budgets": plan.budgets}
    facts["adapter_bytes"] = sum(each.nbytes for each in model.parameters() if job.lora and each.requires_grad)
    if job.plan_file:
        plan.save(job.plan_file)
    with lazytrain.runtime.execute(plan, model, lr=LR) as run:
        yield lambda batch: run.step(batch).loss
        sizes = {buffer.id: buffer.nbytes for buffer in run._engine.tiers.program.buffers}
        on_disk = (op for op, _, _ in run.last_body.executed if op.kind == "transfer" and op.lane == "disk")
        facts["disk_transfers"] = [(op.writes[0].tier == "disk", sizes[op.reads[0].buffer]) for op in on_disk]
        if job.device == "cuda":
            facts["gpu_peak_bytes"] = run.peak_bytes["device"]


CONTESTANTS = {
    "plain": plain,
    "checkpointing": partial(plain, checkpointing=True),
    "deepspeed-cpu": partial(zero3, tier="cpu"),
    "deepspeed-nvme": partial(zero3, tier="nvme"),
    "ddp": partial(data_parallel, sharded=False),
    "fsdp2": partial(data_parallel, sharded=True),
    "lazytrain": planned,
}
