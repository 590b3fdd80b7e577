"""Microbenchmarks of how fast a device computes and copies, on tensors that are not in its cache."""

import math
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import cycle
from typing import get_args

import torch
from torch import Tensor
from torch.nn import functional

from lazytrain.compiler.trace.measurements import WorkCounter
from lazytrain.ir.base import Device
from lazytrain.ir.hardware import Hardware
from lazytrain.ir.precision import NUMERICS, Precision
from lazytrain.models.prepare import compute_dtype
from lazytrain.optim.adamw import AdamWRule
from lazytrain.optim.costs import SAMPLE_SHAPES, sample_rules
from lazytrain.optim.piece import Piece
from lazytrain.optim.rule import Hyperparameters, Rule
from lazytrain.system.sizes import MIB

_SETTINGS = Hyperparameters(lr=1e-5, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)
_REFERENCE_SIZE = 768


def _seconds(action: Callable[[], object], device: Device, sample_seconds: float = 0.06) -> float:
    """The mean time of one call, after a first that warms up."""
    samples: list[float] = []
    while len(samples) < 3 or sum(samples[1:]) < sample_seconds:
        started = time.perf_counter()
        action()
        if device == "cuda":
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - started)
    return statistics.mean(samples[1:])


def _flops(action: Callable[[], object], device: Device, memory_rate: float) -> float:
    """An action's FLOPs per second, leaving out the time of its memory traffic, which is priced on its own."""
    with WorkCounter() as counter:
        action()
    seconds = _seconds(action, device)
    apart_bytes = counter.work.traffic_bytes - counter.work.operand_bytes * (device == "cuda")
    return counter.work.flops / max(seconds - apart_bytes / memory_rate, seconds / 2)


def matmul_rate(device: Device, dtype: torch.dtype, memory_rate: float) -> float:
    """FLOPs per second of a linear layer. A CPU without bf16 can be a hundred times slower, so it starts small."""
    for size in (8192,) if device == "cuda" else (128, _REFERENCE_SIZE):
        if (rate := _flops(linear_layer(size, device, dtype), device, memory_rate)) < 5e9:
            break
    return rate


def reference_matmuls() -> Callable[[], object]:
    """The matmuls that give a CPU's `fp32_flops`, in little memory, to tell how fast it is at this moment."""
    inputs, weight = (torch.full((_REFERENCE_SIZE, _REFERENCE_SIZE), 0.1, dtype=torch.float32) for _ in range(2))
    return lambda: [len(left @ right) for left, right in ((inputs, weight.T), (inputs, weight), (inputs.T, weight))]


def reference_seconds(hardware: Hardware) -> float:
    """How long `reference_matmuls` take according to a profile."""
    flops, nbytes = 2 * _REFERENCE_SIZE**3, 5 * 4 * _REFERENCE_SIZE**2  # `work_of` counts each operand twice
    return 3 * (flops / hardware.fp32_flops + nbytes / (hardware.memory_rate or math.inf))


def linear_layer(size: int, device: Device, dtype: torch.dtype) -> Callable[[], object]:
    """A linear layer's three matmuls, to time. A CPU rotates through weights, since a model's are never cached."""
    inputs, gradient, weight = (torch.randn(size, size, device=device).to(dtype) for _ in range(3))
    weights = cycle([weight.clone() for _ in range(1 if device == "cuda" else 32)])
    return lambda: (inputs @ next(weights).T, gradient @ next(weights), gradient.T @ inputs)


def convolution_rate(device: Device, dtype: torch.dtype, memory_rate: float) -> float:
    """FLOPs per second of a ResNet's bottleneck block, forward and backward."""
    images = _leaf((64 if device == "cuda" else 4, 512, 14, 14), device, dtype)
    weights = [_leaf(shape, device, dtype) for shape in ((256, 512, 1, 1), (256, 256, 3, 3), (512, 256, 1, 1))]

    def block() -> object:
        hidden = images
        for weight in weights:
            hidden = functional.conv2d(hidden, weight, padding=weight.shape[-1] // 2)
        return torch.autograd.grad(hidden, [images, *weights], images)

    return _flops(block, device, memory_rate)


def attention_rate(device: Device, dtype: torch.dtype, memory_rate: float) -> float:
    query, key, value = inputs = [_leaf((32 if device == "cuda" else 2, 8, 384, 64), device, dtype) for _ in range(3)]

    def attention() -> object:
        return torch.autograd.grad(functional.scaled_dot_product_attention(query, key, value), inputs, query)

    return _flops(attention, device, memory_rate)


def function_rate(memory_rate: float) -> float:
    """Elements per second through a norm, an activation and a softmax on the CPU, beside the time of their traffic."""
    inputs = _leaf((1024, 1024), "cpu")

    def functions() -> object:
        return torch.autograd.grad(functional.gelu(functional.layer_norm(inputs, (1024,))).softmax(1), inputs, inputs)

    with WorkCounter() as counter:
        functions()
    seconds = _seconds(functions, "cpu")
    return counter.work.function_numel / max(seconds - counter.work.traffic_bytes / memory_rate, seconds / 4)


def draw_rate() -> float:
    """Random numbers per second on the CPU, as dropout makes them."""
    mask = torch.empty(1 << 20)
    return len(mask) / _seconds(lambda: mask.bernoulli_(0.9), "cpu")


def memory_rate(device: Device) -> float:
    numel, count = (1 << 26, 2) if device == "cuda" else (1 << 21, 12)
    triples = [[torch.ones(numel, device=device) for _ in range(3)] for _ in range(count)]
    return count * 12 * numel / _seconds(lambda: [torch.mul(a, b, out=c) for a, b, c in triples], device)


def kernel_seconds(device: Device) -> float:
    """The overhead of one operator, with Python and autograd around it, from a tiny module's forward and backward."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(8, 8, device=device) for _ in range(20)))
    inputs = torch.ones(2, 4, 8, device=device)
    kernels_per_layer = 14
    return _seconds(lambda: layers(inputs).sum().backward(), device) / (len(layers) * kernels_per_layer)


def link_rates(device: Device) -> tuple[float, float]:
    """Bytes per second from the host to the device, and back."""
    host = torch.ones(64 * MIB, dtype=torch.uint8, pin_memory=device == "cuda")
    target = torch.ones(len(host), dtype=torch.uint8, device=device)
    return (
        len(host) / _seconds(lambda: target.copy_(host, non_blocking=True), device),
        len(host) / _seconds(lambda: host.copy_(target, non_blocking=True), device),
    )


def update_rate(device: Device) -> float:
    """Parameters per second of an fp32 AdamW update, with the scaling that gradient clipping adds."""
    numel = 1 << 26 if device == "cuda" else 1 << 23
    weights, gradients, *moments = (torch.rand(numel, device=device) for _ in range(4))

    def update() -> None:
        AdamWRule().apply([Piece(weights, gradients.mul_(-1.0), moments, step=1)], _SETTINGS)

    return numel / _seconds(update, device)


def update_rates(device: Device) -> dict[str, dict[Precision, float]]:
    """Parameters per second of each optimizer's rule in each precision, with the scaling for gradient clipping."""
    shape, rates = SAMPLE_SHAPES[device], {}
    # Several matrices are used in rotation, so that none is in the cache.
    matrices = [torch.randn(2, shape[0] * shape[1], device=device) / 8 for _ in range(3)]
    for name, rule in sample_rules(device).items():
        state = [torch.zeros(row.shape, dtype=row.dtype, device=device) for row in rule.rows(shape)]
        state = [row.view(-1) if rule.granule else row for row in state]
        # bitsandbytes may be missing, or built for another CUDA. Only its own optimizer is then lost.
        with suppress(ImportError, RuntimeError):
            rule.apply([Piece(matrices[0][0].clone(), matrices[0][1].clone(), state, step=1)], _SETTINGS)
            states = [[row.clone() for row in state] for _ in matrices]
            rates[name] = {each: _rule_rate(rule, each, matrices, states, device) for each in get_args(Precision)}
    return rates


def _rule_rate(
    rule: Rule, precision: Precision, matrices: list[Tensor], states: list[list[Tensor]], device: Device
) -> float:
    dtype, pieces = compute_dtype(torch.float32, precision), []
    for (master, gradients), state in zip(matrices, states, strict=True):
        copy = master.to(dtype) if NUMERICS[precision].has_masters else None
        weights = master.to(dtype if copy is None else master.dtype, copy=True)
        pieces.append(Piece(weights, gradients.to(dtype, copy=True), state, step=2, scale=0.99, copy=copy))
    in_rotation = cycle(pieces)
    return len(pieces[0].weights) / _seconds(lambda: rule.apply([next(in_rotation)], _SETTINGS), device, 0.03)


def _leaf(shape: tuple[int, ...], device: Device, dtype: torch.dtype = torch.float32) -> Tensor:
    return (torch.randn(shape, device=device, dtype=dtype) / 8).requires_grad_()
