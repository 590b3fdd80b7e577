"""Mends the predicted times of a plan for this machine's CPU, by timing the model's real blocks.

A CPU's kernels depart from its profile in ways that only they show: in 16 bits, attention is far more efficient on long
rows than on short ones. But its speed also wanders with other work. So a block is timed in turns with the profile's
matmuls, and the ratio is cached. Only seconds change: no decision of the plan depends on a timing.
"""

import hashlib
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

import torch
from pydantic import TypeAdapter, ValidationError

from lazytrain.compiler.cost.hardware import is_this_machine, kernels
from lazytrain.compiler.cost.model import Prices
from lazytrain.compiler.cost.problem import Problem
from lazytrain.compiler.trace.fallbacks import thread_setup
from lazytrain.compiler.trace.measurements import Call, Work
from lazytrain.compiler.trace.rollback import torch_settings_kept
from lazytrain.compiler.trace.timing import Stopwatch, TimingTracer
from lazytrain.compiler.trace.tracer import Subject
from lazytrain.compiler.trace.values import CPU
from lazytrain.errors import LazyTrainError
from lazytrain.hooks.batches import Batch
from lazytrain.ir.ops import Compute, Op, Recompute
from lazytrain.ir.plan import Plan
from lazytrain.system.files import replacing
from lazytrain.system.internals import free_matmul_buffers, no_autocast, no_dispatch_modes, no_function_modes
from lazytrain.system.machine import cache_folder
from lazytrain.system.pool import Pool
from lazytrain.system.sizes import MIB

_log = logging.getLogger(__name__)
# A smaller step is over sooner than its timing would be. Larger blocks are nearly all matmuls, which the profile knows.
_LEAST_FLOPS, _MOST_SECONDS_A_ROUND = 1e10, 2.5
_LEAST_SHARE = 0.02  # of the step, for all the calls of one kind
_SECONDS, _LEAST_ROUNDS = 1.5, 2
_MATMUL_BYTES = 20 * MIB


class _Measured(NamedTuple):
    """The work of a block's forward or backward, and its time in units of the profile's matmuls."""

    work: Work
    matmuls: float


_Times = dict[int, tuple[_Measured, _Measured]]  # by the position of the first layer of each kind
_CACHED = TypeAdapter(_Times)


def with_block_times(plan: Plan, problem: Problem, subject: Subject, batch: Batch) -> Plan:
    """The plan with the times of its blocks as measured, if it is for this CPU. `batch` is one micro-batch."""
    if plan.options.device != "cpu" or not is_this_machine(plan.hardware):
        return plan
    prices, kinds = problem.prices, _kinds_to_time(problem, subject)
    if not kinds:
        return plan
    calls, mkldnn = problem.graph.calls, torch.backends.mkldnn
    identity = (plan.hardware.name, torch.__version__, prices.precision, plan.autocast, prices.is_threaded)
    settings = mkldnn.enabled, mkldnn.matmul.fp32_precision, torch.get_deterministic_debug_mode()  # type: ignore[attr-defined]
    key = repr((identity, settings, [(first, _kind(calls[first], subject)) for first in kinds]))
    path = cache_folder() / "blocks" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    try:
        times = _CACHED.validate_json(path.read_bytes())
    except (OSError, ValidationError):
        if (room := _room_bytes(plan) - _MATMUL_BYTES) < _needed_bytes(problem, max(kinds)):
            return plan
        try:
            with _inside(room), torch_settings_kept():
                times = _measure(problem, subject, batch, kinds)
        except Exception as error:  # imitated blocks hand on noise, which a model may refuse
            _log.debug("The blocks could not be timed: %r", error)
            return plan
        with suppress(LazyTrainError), replacing(path) as file:
            file.write(_CACHED.dump_json(times))
    return _retimed(plan, prices, {layer: times[first] for first in times for layer in kinds[first]})


def _kind(call: Call, subject: Subject) -> Hashable:
    """A key that is equal for calls that take equally long."""
    weights = [subject.weights[index] for index in call.weights]
    described = tuple((weight.shape, weight.stored_numel, weight.original.requires_grad) for weight in weights)
    flops = call.forward.work.flops, call.backward.work.flops
    return call.module_type, described, flops, call.replay.get("recompute"), call.num_saved


def _kinds_to_time(problem: Problem, subject: Subject) -> dict[int, list[int]]:
    """The layers of each kind that matters to the step, by the first of them."""
    calls, alike = problem.graph.calls, defaultdict(list)
    for position, (call, costed) in enumerate(zip(calls, problem.layers, strict=True)):
        if position and not (call.has_lazy_head or costed.layer.compiled):
            alike[_kind(call, subject)].append(position)
    seconds = [_modelled(call, problem.prices) for call in calls]
    kinds = {each[0]: each for each in alike.values() if len(each) * seconds[each[0]] >= _LEAST_SHARE * sum(seconds)}
    flops = sum(call.forward.work.flops + call.backward.work.flops for call in calls)
    return kinds if flops >= _LEAST_FLOPS and sum(seconds[first] for first in kinds) <= _MOST_SECONDS_A_ROUND else {}


def _modelled(call: Call, prices: Prices) -> float:
    return prices.seconds(call.forward.work + call.backward.work)


def _room_bytes(plan: Plan) -> int:
    """The RAM that the run will fill with tensors, which is free until it opens."""
    memory = plan.programs[0].memory
    return memory["device"].arena_bytes + memory["device"].workspace_bytes + memory["host"].arena_bytes


def _needed_bytes(problem: Problem, last: int) -> int:
    """The least that timing takes: a layer's tensors, with its weights and their gradients."""

    def nbytes(position: int) -> int:
        call, groups = problem.graph.calls[position], problem.layers[position].layer.groups
        weights = sum(problem.groups[index].nbytes("weights") for index in groups)
        return weights * (2 if call.forward.work.flops else 1) + max(call.forward.peak_bytes, call.backward.peak_bytes)

    return max(map(nbytes, range(last + 1)))


@contextmanager
def _inside(nbytes: int) -> Iterator[None]:
    """Reuse pages as a run does, and raise `torch.OutOfMemoryError` for a tensor that would pass `nbytes`."""
    with closing(Pool(nbytes)) as pool, pool.used():
        pool.limit(nbytes, 0)
        pool.count_this_thread(True)
        try:
            yield
        finally:
            pool.count_this_thread(False)
            free_matmul_buffers()


class _AllTimed(BaseException):
    """Ends the trace. The model's own `except Exception` does not catch it."""


def _measure(problem: Problem, subject: Subject, batch: Batch, kinds: Mapping[int, list[int]]) -> _Times:
    """Run the model's forward on real tensors as far as the last of these layers, and time each of them."""
    graph, times = problem.graph, _Times()
    firsts = {(graph.calls[first].path, graph.calls[first].call): first for first in kinds}
    seconds = {first: len(layers) * _modelled(graph.calls[first], problem.prices) for first, layers in kinds.items()}
    last = graph.calls[max(kinds)]

    def is_wanted(call: Call) -> bool:
        if any((each.path, each.call) == (last.path, last.call) for each in tracer.calls[:-1]):
            raise _AllTimed
        return (call.path, call.call) in firsts

    def measure(call: Call, stopwatch: Stopwatch) -> None:
        first = firsts[call.path, call.call]
        try:
            times[first] = _against_matmuls(stopwatch, _SECONDS * seconds[first] / sum(seconds.values()))
        except torch.OutOfMemoryError as error:  # after which the tracer would go on to the next block
            raise MemoryError from error

    heads = {call.path: graph.loss_chunk_rows or 0 for call in graph.calls if call.has_lazy_head}
    with subject.attached():
        tracer = TimingTracer(subject, subject.layers(graph.opened), heads, CPU, is_wanted, measure)
        with (
            thread_setup(subject, tracer.values),
            _other_threads(problem.prices.is_threaded),
            tracer.prepared(batch) as stand_in,
            suppress(_AllTimed),
        ):
            tracer.forward(stand_in)
    return times


def _against_matmuls(stopwatch: Stopwatch, seconds: float) -> tuple[_Measured, _Measured]:
    """Time a block and the matmuls in turns. Means count, since a step meets its share of disturbances."""
    works, samples, end = stopwatch.counted(), list[tuple[float, ...]](), time.perf_counter() + seconds
    with _as_in_the_profile():
        matmuls = kernels.reference_matmuls()
    while len(samples) <= _LEAST_ROUNDS or time.perf_counter() < end:
        with _as_in_the_profile():
            started = time.perf_counter()
            matmuls()
        samples.append((time.perf_counter() - started, *(one.seconds for one in stopwatch.timed())))
    unit, forward, backward = map(statistics.mean, zip(*samples[1:], strict=True))
    return _Measured(works[0], forward / unit), _Measured(works[1], backward / unit)


@contextmanager
def _as_in_the_profile() -> Iterator[None]:
    with no_dispatch_modes(), no_function_modes(), no_autocast():
        yield


@contextmanager
def _other_threads(wanted: bool) -> Iterator[None]:
    """Keep a second set of intra-op threads, as micro-batches do. With more threads than cores, all sleep when idle."""
    with ThreadPoolExecutor(1) as thread:
        if wanted:
            thread.submit(torch.ones, 1 << 17).result()
        yield


def _retimed(plan: Plan, prices: Prices, times: Mapping[int, tuple[_Measured, _Measured]]) -> Plan:
    """Replace the modelled time of each block's own work. What the run adds around it stays as modelled."""
    unit = kernels.reference_seconds(plan.hardware)

    def mended(seconds: float, layer: int, *, backward: bool) -> float:
        measured = times[layer][backward]
        return max(seconds - prices.seconds(measured.work), 0.0) + measured.matmuls * unit

    def of_op(op: Op) -> Op:
        if op.layer is None or op.layer not in times:
            return op
        if isinstance(op, Recompute) and (modelled := prices.seconds((forward := times[op.layer][0]).work)):
            share = min(op.seconds / modelled, 1.0)  # of the forward; any more is the run's own
            return op.model_copy(update={"seconds": op.seconds + share * (forward.matmuls * unit - modelled)})
        if isinstance(op, Compute) and op.action in ("forward", "backward"):
            return op.model_copy(update={"seconds": mended(op.seconds, op.layer, backward=op.action == "backward")})
        return op

    layers = list(plan.layers)
    for index in times:
        forward = mended(layers[index].forward_seconds, index, backward=False)
        backward = mended(layers[index].backward_seconds, index, backward=True)
        layers[index] = layers[index].model_copy(update={"forward_seconds": forward, "backward_seconds": backward})
    programs = []
    for program in plan.programs:
        bodies = tuple(body.model_copy(update={"ops": tuple(map(of_op, body.ops))}) for body in program.bodies)
        programs.append(program.model_copy(update={"bodies": bodies}))
    return plan.model_copy(update={"layers": tuple(layers), "programs": tuple(programs)})
