"""The ways to trace a model, cheapest first: on which device, with which values, and whether blocks are imitated."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import nn

from lazytrain.compiler.trace.measurements import Call
from lazytrain.compiler.trace.timing import Stopwatch, TimingTracer
from lazytrain.compiler.trace.tracer import Subject, Tracer
from lazytrain.compiler.trace.values import CPU, Known, Values
from lazytrain.errors import DoesNotFit, LazyTrainError, ModelError
from lazytrain.models.layers import structure
from lazytrain.system import heap
from lazytrain.system.cuda_allocator import capped, expandable_segments

Result = TypeVar("Result")
Action = Callable[[Tracer], Result]
_log = logging.getLogger(__name__)
# Which tensors have values, and whether identical blocks may be imitated.
_WAYS: tuple[tuple[Known, bool], ...] = (
    ("nothing", True),
    ("inputs", True),
    ("everything", True),
    ("everything", False),
)


def traced(
    action: Action[Result], subject: Subject, layers: Mapping[str, nn.Module], heads: Mapping[str, int]
) -> Result:
    """Run `action` with the cheapest tracer that works: on fake tensors, or at worst on real ones, streaming weights.

    The GPU that a plan is for comes first, and the CPU serves if its memory is too small for real tensors. For any
    other GPU the CPU comes first, so that the plan is the same on all machines, and this one's GPU serves for code that
    runs nowhere else.
    """
    failures: list[Exception] = []
    for device in _devices(subject):
        for known, may_imitate in _WAYS:
            tracer = Tracer(subject, layers, heads, Values(known, device), may_imitate=may_imitate)
            try:
                with thread_setup(subject, tracer.values):
                    return action(tracer)
            except LazyTrainError:
                raise
            except Exception as error:  # any operator may lack a fake kernel, and any model may branch on its data
                _log.debug("A trace on %s with the values of %s failed: %r", device, known, error)
                if known == "everything" and (
                    isinstance(error, torch.OutOfMemoryError) or not tracer.identical.imitations
                ):
                    failures.append(error.with_traceback(None) if device != CPU else error)
                    break
        if device != CPU and not isinstance(failures[-1], torch.OutOfMemoryError):
            break
    raise _refusal(subject, failures) from failures[-1]


def measured(action: Action[Tracer], subject: Subject, layers: Mapping[str, nn.Module], cheap: Tracer) -> Tracer | None:
    """Trace on real tensors on the plan's own GPU, to time the blocks. None if it is absent or the trace fails."""
    if not subject.target.is_here or cheap.values.device == CPU:
        return None
    structures = {path: structure(layer) for path, layer in layers.items()}
    alike = Counter(structures.values())

    def is_repeated(call: Call) -> bool:
        return alike[structures[call.path]] > 1

    def measure(call: Call, stopwatch: Stopwatch) -> None:
        call.forward.timing, call.backward.timing = stopwatch.quickest()

    tracer = TimingTracer(subject, layers, cheap.chunk_rows, cheap.values.device, is_repeated, measure)
    try:
        with thread_setup(subject, tracer.values):
            return action(tracer)
    except Exception as error:  # most often the batch is too large for the budget, and the search will split it
        _log.debug("The blocks could not be timed: %r", error)
        return None


def _devices(subject: Subject) -> Iterator[torch.device]:
    if not subject.target.is_here:
        yield CPU
    if subject.target.device == "cuda" and torch.cuda.is_available():
        yield torch.device("cuda", torch.cuda.current_device())
    if subject.target.is_here:
        yield CPU


def _refusal(subject: Subject, failures: list[Exception]) -> LazyTrainError:
    if any(isinstance(failure, torch.OutOfMemoryError) for failure in failures):
        return DoesNotFit(
            "The model runs only on a GPU, and one of its layers does not fit device_memory for this batch. "
            "Raise device_memory or micro_batches, or use a smaller batch."
        )
    absent = subject.target.device == "cuda" and not torch.cuda.is_available()
    return ModelError(
        f"The model failed on the example batch with {type(failures[-1]).__name__}: {failures[-1]}\n"
        "Check that plain PyTorch can run it on this batch, in this precision."
        + " If its code names the GPU, compile on a machine that has one."
        * absent
    )


@contextmanager
def thread_setup(subject: Subject, values: Values) -> Iterator[None]:
    """Silence warnings during a trace, and keep real tensors on a GPU inside the budget."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    with ExitStack() as stack:
        stack.callback(setattr, logger, "disabled", logger.disabled)
        logger.disabled = True
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        if values.device != CPU and not values.fake:
            # What a trace that failed has left must not count as the program's own.
            heap.give_back()
            torch.cuda.empty_cache()
            stack.callback(torch.cuda.empty_cache)
            stack.enter_context(expandable_segments(values.device))
            reserved_bytes = torch.cuda.memory_reserved(values.device) + subject.target.budget_bytes
            stack.enter_context(capped(values.device, reserved_bytes))
        yield
