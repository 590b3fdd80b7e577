"""The shapes that a step can be given: where the model is cut, and into how many parts the batch is split."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from unittest.mock import patch

from lazytrain.compiler.trace.graph import LayerGraph, trace_layers
from lazytrain.compiler.trace.rows import RowFacts, row_facts
from lazytrain.compiler.trace.tracer import Subject
from lazytrain.distributed.wraps import without_routing
from lazytrain.errors import ModelError
from lazytrain.hooks.batches import Batch
from lazytrain.hooks.rows import Rows, placeholder_tokens
from lazytrain.models.experts import find_experts, treats_tokens_alone
from lazytrain.models.layers import can_open, find_layers
from lazytrain.models.prepare import is_transformers_model

_MOST_LOSS_ROWS = {"cpu": 256, "cuda": 4096}


@dataclass(frozen=True)
class Shape:
    """One way to run a step: which modules are cut into finer layers, and how many micro-batches there are."""

    opened: frozenset[str]
    num_micro_batches: int
    lean: bool = False  # with the smallest chunks, which do not depend on the budget
    per_pass: int | None = None  # how many micro-batches pass through the model together; None for all


class Traces:
    """A cache of layer graphs, which searches share: none depends on budgets, hardware speeds or the optimizer."""

    def __init__(self, subject: Subject, batch: Batch, whole: "Traces | None" = None) -> None:
        """Start with no traces. If `subject` is one rank's share of a model, `whole` has those of all of it."""
        self._whole, self._rows = whole, Rows(batch, placeholder_tokens(subject.model))
        self.subject, self.rows = subject, self._rows.count
        self._graphs: dict[tuple[frozenset[str], int, bool], LayerGraph] = {}

    def resized(self, rows: int) -> Batch:
        return self._rows.resized(rows)

    def graph(self, opened: frozenset[str], rows: int, lean: bool) -> LayerGraph:
        """The layer graph of a micro-batch of `rows` at one cut, traced on first use."""

        def loss_rows(width: int) -> int:
            # A chunk of logits is then half as large as the head's weight.
            most = min(1 << max(width // 2, 64).bit_length() - 1, _MOST_LOSS_ROWS[self.subject.target.device])
            return most // 4 if lean else most

        key, other = (opened, rows, lean), self._graphs.get((opened, rows, not lean))
        if key not in self._graphs:
            # `lean` changes only the chunks of the loss, so a graph that has none serves both ways.
            same = other if other and other.loss_chunk_rows is None else None
            with self.subject.attached():
                self._graphs[key] = same or trace_layers(self.subject, self.resized(rows), opened, loss_rows)
        return self._graphs[key]

    @property
    def may_split(self) -> bool:
        """Whether gradient accumulation over micro-batches gives the gradient of the whole batch."""
        if self._whole:
            return self._whole.may_split
        are_known = all(map(treats_tokens_alone, find_experts(self.subject.model).values()))
        return (self.row_facts if are_known else self._facts).may_split

    @cached_property
    def row_facts(self) -> RowFacts:
        """What the loss does with the rows, apart from the order in which experts add up."""
        if self._whole:
            return self._whole.row_facts
        if not find_experts(self.subject.model):
            return self._facts
        self.graph(frozenset(), self.rows or 1, lean=False)
        with without_routing(self.subject.model):
            return self._find_facts()

    @cached_property
    def keeps_rows_apart_but_for_balance(self) -> bool:
        """Whether the rows of a mixture are independent once transformers leaves its balance loss out."""
        if self._whole:
            return self._whole.keeps_rows_apart_but_for_balance
        configs = {id(m.config): m.config for m in self.subject.model.modules() if is_transformers_model(m)}
        with ExitStack() as stack:
            for config in (each for each in configs.values() if getattr(each, "output_router_logits", False)):
                stack.enter_context(patch.object(config, "output_router_logits", False))
            stack.enter_context(without_routing(self.subject.model))
            return self._find_facts().kept_apart

    @cached_property
    def _facts(self) -> RowFacts:
        return self._find_facts()

    def _find_facts(self) -> RowFacts:
        coarsest = (graph for (opened, _, _), graph in self._graphs.items() if not opened)
        graph = next(coarsest, None) or self.graph(frozenset(), self.rows or 1, lean=False)
        facts = row_facts(self.subject, find_layers(self.subject.model, graph.opened), self._rows)
        return facts._replace(kept_apart=facts.kept_apart and graph.tensor_left_on is None)


class Shapes:
    """The cuts and the numbers of micro-batches that the search may try, for a batch of `rows`."""

    def __init__(self, traces: Traces, rows: int, *, in_expectation: bool = False) -> None:
        """With `in_expectation`, micro-batches need not draw the random numbers that the whole batch would."""
        self.traces, self.subject, self.rows, self._in_expectation = traces, traces.subject, rows, in_expectation

    def graph(self, shape: Shape) -> LayerGraph:
        graph = self._graph_of(shape.opened, -(-self.rows // shape.num_micro_batches), shape.lean)
        if shape.num_micro_batches > 1 and graph.tensor_left_on is not None:
            raise ModelError(
                f"{graph.tensor_left_on or 'The model'} keeps a tensor on itself during forward, which "
                "micro-batches would overwrite for each other. Use micro_batches=1."
            )
        return graph

    def micro_batch(self, count: int) -> Batch:
        """The largest of `count` micro-batches."""
        return self.traces.resized(-(-self.rows // count))

    def _graph_of(self, opened: frozenset[str], rows: int, lean: bool) -> LayerGraph:
        return self.traces.graph(opened, rows, lean)

    def cuts(self, num_micro_batches: int) -> Iterator[frozenset[str]]:
        """Ever finer cuts of the model. Each opens the largest layers of the last, while the very largest can open."""
        opened: frozenset[str] = frozenset()
        while True:
            graph = self.graph(Shape(opened, num_micro_batches))
            yield opened
            layers = self.subject.layers(graph.opened)
            sizes = {
                call.path: call.backward.peak_bytes
                + sum(8 * self.subject.weights[index].stored_numel for index in call.weights)
                for call in graph.calls[1:]
            }
            # A module that runs in pieces recomputes its parts in backward, so they cannot be layers.
            closed = {wrap.path for wrap in self.subject.share.wraps if wrap.style == "pieces"}
            openable = {path for path in sizes if can_open(layers[path]) and path not in closed}
            if not sizes or max(sizes, key=sizes.__getitem__) not in openable:
                return
            largest = max(sizes.values())
            opened = graph.opened | {path for path in openable if 2 * sizes[path] > largest}

    @cached_property
    def counts(self) -> list[int]:
        """The numbers of micro-batches above one that leave the gradient the same.

        They are about each power of two, dividing the rows evenly where that can.
        """
        if self.rows < 2 or not (self._in_expectation or self.traces.may_split):
            return []
        powers = [1 << power for power in range(1, self.rows.bit_length())]
        even = [next((n for n in range(power, 2 * power) if self.rows % n == 0), power) for power in powers]
        return sorted({*even, self.rows})
