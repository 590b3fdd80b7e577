"""Times calls of blocks on real tensors, forward and backward, away from the trace that watches them."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lazytrain.compiler.trace.measurements import Call, Timing, Work, WorkCounter
from lazytrain.compiler.trace.traced_call import TracedCall
from lazytrain.compiler.trace.tracer import Subject, Tracer
from lazytrain.compiler.trace.values import Values
from lazytrain.hooks.randomness import AllRandomState, generators_untouched
from lazytrain.hooks.shortcuts import has_large_table
from lazytrain.hooks.snapshot import Snapshot
from lazytrain.hooks.stash import map_tensors, tensors_in
from lazytrain.system.internals import no_dispatch_modes, tree_leaves, version

Figure = TypeVar("Figure")
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 2, 8, 0.05


class Stopwatch:
    """Times a block. Make it before the traced call, so that it runs in the same state and down the same branches."""

    def __init__(
        self,
        module: nn.Module,
        run: Callable[..., Any],
        args: Any,
        kwargs: Any,
        weights: Sequence[Tensor],
        device: torch.device,
    ) -> None:
        self._run, self._weights, self._device = run, weights, device
        self._arguments, self._keywords = (args, tuple(kwargs.values())), tuple(kwargs)
        with no_dispatch_modes():
            self._snapshot = Snapshot(module, map_tensors(self._arguments, Tensor, lambda _: None))
        self._generators = AllRandomState(device)

    def timed(self) -> tuple[Timing, Timing]:
        """One round of forward and backward."""
        return self._round(self._timed)

    def counted(self) -> tuple[Work, Work]:
        """The work that a round covers. A call's own figures also hold the code up to the next layer."""
        return self._round(_counted)

    def quickest(self) -> tuple[Timing, Timing]:
        """The quickest of several rounds, since the first may build kernels."""
        rounds: list[tuple[Timing, Timing]] = []
        while len(rounds) < _LEAST_ROUNDS or (
            len(rounds) < _MOST_ROUNDS and sum(one.seconds for pair in rounds[1:] for one in pair) < _ENOUGH_SECONDS
        ):
            rounds.append(self.timed())
        forwards, backwards = zip(*rounds, strict=True)
        return min(forwards), min(backwards)

    def _round(self, measure: Callable[[Callable[[], Any]], tuple[Any, Figure]]) -> tuple[Figure, Figure]:
        with no_dispatch_modes(), generators_untouched(self._device), self._snapshot.restored():
            self._generators.restore()
            # Copies, which the block may change in place.
            copies = {id(t): t.detach().requires_grad_(t.requires_grad) for t in tensors_in(self._arguments)}
            leaves = [leaf for leaf in (*copies.values(), *self._weights) if leaf.requires_grad]
            copies = {key: tensor.clone() if tensor.requires_grad else tensor for key, tensor in copies.items()}
            args, values = map_tensors(self._arguments, Tensor, lambda tensor: copies[id(tensor)])
            result, forward = measure(lambda: self._run(*args, **dict(zip(self._keywords, values, strict=True))))
            outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor) and leaf.requires_grad]
            if not outputs or not leaves:
                return forward, measure(lambda: None)[1]
            gradients = [torch.randn_like(output) for output in outputs]
            return forward, measure(lambda: torch.autograd.grad(outputs, leaves, gradients, allow_unused=True))[1]

    def _timed(self, action: Callable[[], Any]) -> tuple[Any, Timing]:
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize(self._device)
        started = time.perf_counter()
        result = action()
        launched = time.perf_counter()
        synchronize(self._device)
        return result, Timing(time.perf_counter() - started, launched - started)


def _counted(action: Callable[[], Any]) -> tuple[Any, Work]:
    with WorkCounter() as counter:
        result = action()
    return result, counter.work


class TimingTracer(Tracer):
    """A trace on real tensors, which hands `measure` a stopwatch for each call that is `wanted` and not imitated."""

    def __init__(
        self,
        subject: Subject,
        layers: Mapping[str, nn.Module],
        chunk_rows: Mapping[str, int],
        device: torch.device,
        wanted: Callable[[Call], bool],
        measure: Callable[[Call, Stopwatch], None],
    ) -> None:
        super().__init__(subject, layers, chunk_rows, Values("everything", device))
        self._wanted, self._take_times = wanted, measure

    def _record(
        self, traced_call: TracedCall, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        call, share = traced_call.call, self._subject.share
        # A split block would be timed without its collectives, and a head or a table without its shortcut.
        if not self._wanted(call) or share.tp * share.ep > 1 or call.path in self.chunk_rows or has_large_table(module):
            return super()._record(traced_call, module, run, args, kwargs)
        weights = [stand_in.leaf for stand_in in self._in_scope]
        stopwatch, inputs = Stopwatch(module, run, args, kwargs, weights, self.values.device), (args, *kwargs.values())
        versions = list(map(version, tensors_in(inputs)))
        output = super()._record(traced_call, module, run, args, kwargs)
        if versions == list(map(version, tensors_in(inputs))):
            with suppress(torch.OutOfMemoryError):  # it holds all the block's gradients at once
                for stand_in in self._in_scope:
                    self.profiler.fill(stand_in)
                self._take_times(call, stopwatch)
        return output
