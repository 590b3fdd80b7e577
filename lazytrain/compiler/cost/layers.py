"""Builds the planning problem from a layer graph: the time and memory of each layer, in each way that it can save."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from lazytrain.compiler.cost import python_time
from lazytrain.compiler.cost.groups import make_groups, update_workspace
from lazytrain.compiler.cost.model import Prices, outside_arenas
from lazytrain.compiler.cost.problem import LayerCost, ModeCost, Problem
from lazytrain.compiler.distributed import collectives, pipeline
from lazytrain.compiler.distributed.pipeline import balanced
from lazytrain.compiler.distributed.refusals import refuse_unlayable
from lazytrain.compiler.trace.graph import LayerGraph
from lazytrain.compiler.trace.measurements import Call, Pass, Work
from lazytrain.compiler.trace.tracer import Subject
from lazytrain.errors import ModelError
from lazytrain.hooks.codecs import TEMPORARY_BYTES_PER_ELEMENT, TILE_NUMEL
from lazytrain.hooks.compression import codec_for
from lazytrain.ir.base import Tier
from lazytrain.ir.model import Group, Layer, Parameter
from lazytrain.ir.ops import Mode
from lazytrain.ir.options import Options
from lazytrain.ir.plan import Memory
from lazytrain.models.compiled_blocks import compiled_layers
from lazytrain.models.prepare import buffer_dtypes
from lazytrain.optim.powersgd import is_compressed
from lazytrain.system.sizes import MIB, PAGE_BYTES, round_up

# The RAM that `torch.compile` takes for a block, and before that for its imports, unless the user has called it.
_COMPILER_BYTES, _DYNAMO_BYTES = 128 * MIB, 96 * MIB

# A mode that saves less than this is not worth a variable in the MILP.
_MOST_SHARE = 0.9
_KERNELS_PER_TILE = 10


class Coding(NamedTuple):
    """What it saves and costs to store one layer's activations compressed."""

    saved_bytes: int
    moved_bytes: float  # the part of those that is usually filled, and so has to be transferred
    seconds: float  # to encode; decoding takes as long
    workspace_bytes: int


def make_problem(subject: Subject, graph: LayerGraph, options: Options, prices: Prices, chunk_numel: int) -> Problem:
    """Price a traced graph: cut it into pipeline segments, group its parameters, and cost each layer's modes."""
    count, num_stages = prices.num_micro_batches, prices.mesh.pp
    # torch.compile cannot follow packed weights, or the parts of a mixture.
    is_plain = not (subject.share.wraps or subject.cut)
    unpacked = (call for call in graph.calls[1:] if not any(subject.weights[index].packed for index in call.weights))
    paths = (call.path for call in unpacked if is_plain and not call.has_lazy_head)
    compiled = compiled_layers(subject.model, paths, all_blocks=options.compile_blocks)
    calls = [call.fused() if call.path in compiled else call for call in graph.calls]
    inner = [collectives.priced(call, prices) for call in calls]
    seconds = [
        prices.seconds(call.forward.work + call.backward.work) + collectives.total_seconds(own.forward + own.backward)
        for call, own in zip(calls, inner, strict=True)
    ]
    segments = balanced(graph, seconds, pipeline.num_segments(options.pipeline_schedule, num_stages))
    groups = make_groups(subject, graph, options, chunk_numel, prices, segments)
    refuse_unlayable(subject, graph, options, groups)
    group_of = {member.parameter: index for index, group in enumerate(groups) for member in group.members}
    resident = {index for index, group in enumerate(groups) if group.resident}
    # Module buffers stay on the device. A run works on copies of them, so that the model's own survive a failure.
    standing = sum(
        buffer.numel() * dtype.itemsize for _, _, buffer, dtype in buffer_dtypes(subject.model, options.precision)
    )
    standing += graph.batch_bytes * count
    orders = [pipeline.action_order(options.pipeline_schedule, num_stages, stage, count) for stage in range(num_stages)]
    in_flight = [pipeline.most_in_flight(order) if num_stages > 1 else count for order in orders]
    crossings = {segments[i]: graph.live_bytes_before(i) for i in range(1, len(calls)) if segments[i] > segments[i - 1]}

    def workspace(one: Pass, segment: int) -> int:
        # A micro-batch holds what it received and what it sent, and either may be on its way.
        messages = crossings.get(segment, 0) + crossings.get(segment + 1, 0)
        others = in_flight[segment % num_stages] - 1
        return standing + one.peak_bytes + others * (one.edge_bytes + messages) + 3 * messages

    layers = []
    for position, (call, segment) in enumerate(zip(calls, segments, strict=True)):
        used = resident | {group_of[index] for index in call.weights}
        # A resident gradient may arrive anywhere.
        needs_backward = call.needs_backward or any(groups[index].trainable for index in resident)
        layer = Layer(
            path=call.path,
            call=call.call,
            module_type=call.module_type,
            inputs=graph.inputs(position),
            groups=tuple(sorted(used)),
            backward_groups=tuple(sorted(used if call.backward_reads_weights else resident)),
            needs_backward=needs_backward,
            replayable=call.replayable,
            lazy_head=call.has_lazy_head,
            chained=call.chained,
            forward_seconds=prices.seconds(
                call.forward.work, call.forward.timing, python_time.forward(call, None, prices.accumulates)
            ),
            backward_seconds=prices.seconds(
                call.backward.work, call.backward.timing, python_time.backward(call, prices.accumulates)
            ),
            training=call.training,
            switches=call.switches,
            compiled=call.path in compiled,
            recomputed_bytes=call.recomputed_bytes,
            segment=segment,
            needed_until=graph.needed_until(position) if num_stages > 1 else (),
            tapped=graph.is_tapped(position) and num_stages > 1,
            collectives=collectives.declared(call),
        )
        modes = {mode: _mode_cost(call, mode, prices) for mode in _allowed_modes(call, options) if needs_backward}
        coded = codings(call, options, prices) if needs_backward and not options.stashes_weights else {}
        if layer.compiled:  # these two look at single operators
            modes, coded = {mode: cost for mode, cost in modes.items() if mode != "selective"} or modes, {}
        # Whoever pins the activations and asks for lossy compression wants it used.
        if coded and options.activations != "auto" and options.compress_activations != "lossless":
            modes = {}
        modes |= {mode: _coded_cost(call, coding, prices) for mode, coding in coded.items()}
        if options.stashes_weights:
            stashed = sum(groups[index].nbytes("weights") for index in used if groups[index].trainable)
            modes = {mode: replace(cost, saved_bytes=cost.saved_bytes + stashed) for mode, cost in modes.items()}
        extra = max((coding.workspace_bytes for coding in coded.values()), default=0)
        forward, backward = (workspace(one, segment) + extra for one in (call.forward, call.backward))
        crossing = crossings[segment] if position and segment > segments[position - 1] else 0
        layers.append(LayerCost(layer, modes, forward, backward, crossing, inner[position]))

    parameters = tuple(weight.describe() for weight in subject.weights)
    outside = []
    for stage, num_threads in enumerate(in_flight):
        own = [pair for pair in zip(calls, layers, strict=True) if pair[1].layer.segment % num_stages == stage]
        held = [groups[index] for index in {index for _, costed in own for index in costed.layer.groups}]
        outside.append(_outside(own, held, parameters, options, prices, num_threads, graph.fragmentation_bytes))
    return Problem(options, prices, parameters, groups, tuple(layers), graph, tuple(outside))


def _outside(
    layers: Sequence[tuple[Call, LayerCost]],
    groups: Sequence[Group],
    parameters: Sequence[Parameter],
    options: Options,
    prices: Prices,
    num_threads: int,
    fragmentation_bytes: int,
) -> dict[Tier, Memory]:
    """The memory that one pipeline stage needs beside its arenas, in each tier."""
    workspace_bytes = max(max(costed.forward_workspace_bytes, costed.backward_workspace_bytes) for _, costed in layers)
    for_updates = update_workspace(groups, options)
    memory = outside_arenas(
        prices,
        workspace_bytes + for_updates["device"] + _exchange_workspace(groups, parameters, options),
        fragmentation_bytes,
        num_kernels=num_threads * sum(call.forward.work.num_kernels for call, _ in layers),
        num_buffers=3 * sum(group.num_chunks for group in groups) + prices.num_micro_batches * len(layers),
        largest_bytes=max(call.backward.peak_bytes for call, _ in layers),
        threads=num_threads,
        convolution_flops=sum(call.forward.work.convolution_flops for call, _ in layers),
    )
    memory["host"] = memory["host"].model_copy(update={"workspace_bytes": for_updates["host"]})
    if any(costed.layer.compiled for _, costed in layers):
        tier: Tier = "device" if options.device == "cpu" else "host"
        nbytes = memory[tier].overhead_bytes + _COMPILER_BYTES + _DYNAMO_BYTES * options.compile_blocks
        memory[tier] = memory[tier].model_copy(update={"overhead_bytes": nbytes})
    return memory


def _exchange_workspace(groups: Sequence[Group], parameters: Sequence[Parameter], options: Options) -> int:
    """Workspace for summing gradients: a chunk from gloo or in bf16, and PowerSGD's residuals and one fp32 group."""
    summed = [group for group in groups if group.summed_over]
    each_bytes = 8 if options.device == "cpu" else 4 * (options.compress_gradients == "bf16")
    nbytes = max(
        (each_bytes * group.chunk_numel(chunk) for group in summed for chunk in range(group.num_chunks)), default=0
    )
    if options.compress_gradients == "powersgd":
        members = (parameters[member.parameter] for group in summed for member in group.members)
        nbytes += sum(4 * each.numel for each in members if is_compressed(each.shape, options.powersgd_rank))
        nbytes += max((8 * group.numel for group in summed), default=0)
    return nbytes


def _allowed_modes(call: Call, options: Options) -> tuple[Mode, ...]:
    """The uncompressed modes that a layer may use. "selective" and "recompute" are activation checkpointing."""
    pin = options.activations
    if pin == "selective" or pin == "recompute":
        if call.why_not_replayable:
            raise ModelError(
                f"{call.path} cannot be recomputed, because {call.why_not_replayable}. "
                "Use activations='auto', 'offload' or 'keep'."
            )
        if pin == "selective" and call.has_raw_kernels:
            raise ModelError(
                f"{call.path} launches kernels that are no torch operators, so selective recomputation cannot tell "
                "what they overwrite. Use activations='recompute' or 'auto'."
            )
        return (pin,) if call.replayable else ("keep",)
    worthwhile = call.replayable and call.backward_reads_weights and call.replay
    if pin != "auto" or not worthwhile:
        return ("keep",)
    others: tuple[Mode, ...] = ("recompute",) if call.has_raw_kernels else ("selective", "recompute")
    return ("keep", *(mode for mode in others if call.saved_bytes[mode] < call.saved_bytes["keep"]))


def _coded_cost(call: Call, coding: Coding, prices: Prices) -> ModeCost:
    forward_seconds = _mode_cost(call, "keep", prices).forward_seconds + coding.seconds
    return ModeCost(coding.saved_bytes, forward_seconds, coding.seconds, coding.moved_bytes / coding.saved_bytes)


def _mode_cost(call: Call, mode: Mode, prices: Prices) -> ModeCost:
    saved_bytes = round_up(call.saved_bytes.get(mode, 0), PAGE_BYTES)
    replay = call.replay.get(mode, Work())
    forward, threaded = call.forward, prices.accumulates
    forward_seconds = prices.seconds(
        forward.work, forward.timing, python_time.forward(call, mode, threaded), saved_bytes
    )
    timing = prices.share_of(forward.timing, forward.work, replay)
    return ModeCost(saved_bytes, forward_seconds, prices.seconds(replay, timing, python_time.replay(call, mode)))


def codings(call: Call, options: Options, prices: Prices) -> dict[Mode, Coding]:
    """The compressed modes that the planner may choose for a layer."""
    found: dict[Mode, Coding] = {}
    pinned = options.activations in ("selective", "recompute") or options.policy != "optimal"
    if options.compress_activations == "none" or pinned:
        return found
    to_beat: float = call.saved_bytes.get("keep", 0)
    # Sparse storage saves only traffic.
    modes: tuple[Mode, ...] = ("compressed",) if options.activations == "keep" else ("compressed", "sparse")
    for mode in modes:
        coding = _coding(call, mode, options, prices)
        if coding.moved_bytes < _MOST_SHARE * to_beat:
            found[mode], to_beat = coding, coding.moved_bytes
    return found


def _coding(call: Call, mode: Mode, options: Options, prices: Prices) -> Coding:
    tile, saved, unfilled, updates, kernels, largest = TILE_NUMEL[options.device], 0.0, 0.0, 0.0, 0.0, 0
    for (need, dtype), numel in call.saved_numel.items():
        if codec := codec_for(need, dtype, mode, options.compress_activations):
            nbytes = numel * codec.bytes_per_element(dtype.itemsize)
            saved, unfilled = saved + nbytes, unfilled + nbytes * (1 - codec.usual_share)
            updates += numel * codec.costs[options.device] / 2
            kernels += _KERNELS_PER_TILE * (1 + numel / tile)
            largest = max(largest, min(numel, tile))
        else:
            saved += numel * dtype.itemsize
    saved_bytes = round_up(max(int(saved), 1), PAGE_BYTES)
    seconds = updates / prices.hardware.update_rate("device") + kernels * prices.hardware.kernel_seconds
    return Coding(saved_bytes, saved_bytes - unfilled, seconds, largest * TEMPORARY_BYTES_PER_ELEMENT)
