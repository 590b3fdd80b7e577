"""What each layer hands on to later ones, and by which routes. That decides where a pipeline can be cut."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lazytrain.compiler.capture.call import Call
from lazytrain.internals import Operator
from lazytrain.layerwise.stash import is_plain
from lazytrain.parallel.provenance import Marks, Provenance, steers
from lazytrain.parallel.results import Opaque, Taps, described

# A mark is a call's position and the number of one of its outputs, or this for all else that it computed.
_INSIDE = -1
_END = 1 << 30


class Handovers:
    """A later stage runs the model's code between layers again, so only layers and the loss count as users."""

    def __init__(self) -> None:
        self._provenance = Provenance()
        self._calls: list[Call] = []
        self._inside: int | None = None
        self._since_layer: Marks = frozenset()
        self._last_users: dict[tuple[int, int], int] = {}
        self._num_own_outputs: dict[int, int] = {}

    def observe(self, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        marks = self._provenance.read_by(operator, args, kwargs)
        if self._inside is not None:
            self._use(marks, self._inside)
            marks = frozenset({(self._inside, _INSIDE)})
        else:
            self._since_layer |= marks
            if steers(operator) or any(slot == _INSIDE for _, slot in marks):
                self._use(marks, _END)
        self._provenance.mark_results(operator, args, kwargs, result, marks)

    def enter(self, call: Call, arguments: Any) -> None:
        self._inside, self._since_layer = len(self._calls), frozenset()
        self._calls.append(call)
        self._use(self._provenance.of(arguments), self._inside)

    def leave(self, output: Any, taps: Taps, *, left_traces: bool) -> None:
        position, call, self._inside = len(self._calls) - 1, self._calls[-1], None
        tensors: list[Tensor] = []
        try:
            described(output, tensors.append)
            self._num_own_outputs[position] = len(tensors)
            described([tapped for _, tapped in taps], tensors.append)
        except Opaque as kind:
            call.why_bound = f"returns a {kind}, which cannot be sent"
        if left_traces:
            call.why_bound = "changes an attribute or a container, which another rank would not see"
        call.bound_until = _END if call.why_bound or not all(map(is_plain, tensors)) else 0
        call.output_bytes = tuple(tensor.numel() * tensor.dtype.itemsize for tensor in tensors)
        for slot, tensor in enumerate(tensors):
            self._provenance.add(tensor, [(position, slot)], without=[(position, _INSIDE)])

    def finish(self, loss: Tensor) -> None:
        self._use(self._since_layer | self._provenance.of(loss), _END)

    def write(self, planned: Sequence[Call]) -> None:
        """Into the calls, now that their places among the plan's layers are known."""
        places = {id(call): index for index, call in enumerate(planned)}

        def until(position: int, slot: int) -> int:
            user = self._last_users.get((position, slot), position)
            return 0 if user == position else len(planned) if user == _END else places[id(self._calls[user])]

        traced = set(map(id, self._calls))
        for call in (call for call in planned if id(call) not in traced):
            call.output_bytes = ()
        for position, call in enumerate(self._calls):
            call.needed_until = tuple(until(position, slot) for slot in range(len(call.output_bytes)))
            call.tapped = any(call.needed_until[self._num_own_outputs.get(position, 0) :])
            if leaks := until(position, _INSIDE):
                call.bound_until = max(call.bound_until, leaks)
                call.why_bound = call.why_bound or "hands a tensor on by another route than its output"

    def _use(self, marks: Marks, position: int) -> None:
        for mark in marks:
            self._last_users[mark] = max(self._last_users.get(mark, 0), position)
