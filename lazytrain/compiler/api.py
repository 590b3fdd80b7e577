"""`lazytrain.compile`, which takes a model through the five stages: trace, cost, plan, lower and verify.

The stages sit inside a search, because only a lowered plan shows whether it fits and how fast it is:

    for each promising layout of the ranks, if there are several     Compiler._layouts
      for each value of an optimizer option that is "auto"           tuned
        for each cut into layers, and number of micro-batches        Search.best
          1. trace, unless this shape has been traced already        Traces.graph, which calls trace_layers
          2. cost                                                    Fitting.problem, which calls make_problem
          with lower capacities, until the addresses fit             Fitting.pack
            3. plan                                                  Policy.decide
            4. lower, as far as addresses                            Packed
          finish lowering, and simulate the step                     Packed.program, Outcome.seconds
    on this machine's CPU, time its blocks                           with_block_times
    5. verify the plan that wins                                     verify
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Unpack

import torch
from torch import nn

from lazytrain.compiler.cost.block_times import with_block_times
from lazytrain.compiler.cost.hardware import is_this_machine
from lazytrain.compiler.distributed.layouts import Candidate, candidates
from lazytrain.compiler.planner.cutting import part_counts, with_fewest_parts
from lazytrain.compiler.planner.search import Outcome, Search
from lazytrain.compiler.planner.shapes import Shapes, Traces
from lazytrain.compiler.planner.tuning import tuned
from lazytrain.compiler.request import Request, count_ranks, resolve
from lazytrain.compiler.trace.position_wise import in_pieces
from lazytrain.compiler.trace.rollback import ProgramState
from lazytrain.compiler.trace.rows import RowFacts
from lazytrain.compiler.trace.sharding import Share
from lazytrain.compiler.trace.tracer import Subject, Target
from lazytrain.distributed.communicator import Communicator
from lazytrain.distributed.expert_parts import CutExperts
from lazytrain.distributed.splitting import split_model
from lazytrain.distributed.world import world_size
from lazytrain.errors import BatchError, DoesNotFit, LazyTrainError, ModelError, OptionError
from lazytrain.hooks.autocast import Autocast
from lazytrain.hooks.batches import Batch, LossFn, check_callable_with
from lazytrain.hooks.micro_batches import OwnMicroBatches, bounds_of, covering, listed
from lazytrain.hooks.rows import Rows, placeholder_tokens
from lazytrain.ir import codec
from lazytrain.ir.plan import Plan
from lazytrain.ir.verify import verify
from lazytrain.models.prepare import weight_dtypes
from lazytrain.models.weights import find_weights
from lazytrain.options import CompileOptions, with_option_parameters
from lazytrain.system import heap
from lazytrain.system.sizes import GIB

_log = logging.getLogger(__name__)
# How much slower than the first the second and the third layout may look, and still be planned in full.
_PROMISING = (1.25, 1.05)
_MOST_TOO_LARGE = 6


@with_option_parameters
def compile(
    model: nn.Module, example_batch: Batch, *, loss_fn: LossFn | None = None, **options: Unpack[CompileOptions]
) -> Plan:
    """Plan a training step of `model` on batches up to the size of `example_batch`.

    A list of batches plans one update over that many micro-batches.
    The options, such as `device_memory="4GiB"`, are listed in docs/api.md. Nothing in the model changes. Raises
    `DoesNotFit` if no plan stays inside the budgets. Under torchrun, rank 0 makes a plan for all ranks and sends it.
    """
    return compiled(model, example_batch, loss_fn, options)


def compiled(
    model: nn.Module, batch: Batch, loss_fn: LossFn | None, options: Mapping[str, Any], *, splits_balance: bool = False
) -> Plan:
    """`compile`. With `splits_balance`, `auto` may take a mixture's balance loss for each micro-batch alone."""
    with Communicator(alone=not 1 < world_size() == count_ranks(options.get("parallel"))) as comm:
        with comm.together(), heap.bounded(), torch.inference_mode(False):
            if comm.rank == 0:
                plan = Compiler(model, batch, loss_fn, splits_balance=splits_balance).plan(options)
                verify(plan)
        if comm.size > 1:
            plan = codec.decode(comm.from_first(b"" if comm.rank else codec.encode(plan)))
    heap.give_back()
    return plan


class Compiler:
    """Plans one model and batch under any number of options. They share the traces, which take most of the time."""

    def __init__(
        self, model: nn.Module, batch: Batch, loss_fn: LossFn | None = None, *, splits_balance: bool = False
    ) -> None:
        self._splits_balance = splits_balance
        self._model, self._loss_fn, self._listed = model, loss_fn, listed(batch)
        self._weights, self._bounds = find_weights(model), bounds_of(self._listed or [batch])
        if self._listed:
            batch = covering(self._listed, placeholder_tokens(model))
            self._bounds |= bounds_of([*self._listed, batch])
        self._batch = batch
        check_callable_with(batch, loss_fn)
        self._rows = Rows(batch, placeholder_tokens(model))
        if not any(weight.original.requires_grad for weight in self._weights):
            raise ModelError("The model has no trainable parameter. Call requires_grad_() on those that should learn.")
        if unpacked := [weight for weight in self._weights if weight.original.requires_grad and weight.matrices]:
            _log.warning(
                "%s weights, such as %s, are quantised and will be trained, so they are dequantised. "
                "To keep them packed, freeze them and train adapters.",
                len(unpacked),
                unpacked[0].name,
            )
        self._traces: dict[Any, Traces] = {}

    def request(self, options: Mapping[str, Any]) -> Request:
        """Check the options, and resolve the hardware and the budgets."""
        request = resolve(options, self._weights)
        if self._listed:
            request = self._for_list(request, len(self._listed))
        elif request.options.micro_batches not in ("auto", 1):
            self._rows.split(2)  # which says why, if the batch has no rows
        heap.limit_kernel_caches(request.options.device, is_16_bit=request.options.numerics.is_16_bit)
        return replace(request, expert_parts=part_counts(self._model, self._weights, request)[0][0])

    def _for_list(self, request: Request, count: int) -> Request:
        """Pin the number of micro-batches to what each replica gets of a list."""
        options = request.options
        if options.micro_batches not in ("auto", count):
            raise OptionError(f"micro_batches={options.micro_batches}, but the list has {count}. Leave it out.")
        own = count if isinstance(self._listed, OwnMicroBatches) else math.ceil(count / options.mesh.dp)
        return replace(request, options=options.model_copy(update={"micro_batches": own}), listed=True)

    def search(self, request: Request) -> Search:
        return Search(self._shapes(request), request)

    def _shapes(self, request: Request) -> Shapes:
        traces = self.traces(request)
        num_parts = int(request.options.micro_batches) if self._listed else 1
        return Shapes(traces, (traces.rows or 1) * num_parts, in_expectation=request.in_expectation)

    def traces(self, request: Request) -> Traces:
        """The traces of one rank's share of the model and the batch."""
        options, mesh = request.options, request.options.mesh
        layout = repr((options.parallel, request.ranks.tp_plan, mesh.ep > 1 and options.stashes_weights))
        key = options.precision, _target(request), options.sequence_pieces, layout, request.expert_parts
        if key in self._traces:
            return self._traces[key]
        splitting = split_model(self._model, options, request.ranks.tp_plan)
        whole = self._whole(request) if options.parallel or request.expert_parts > 1 else None
        share = Share(
            mesh.tp,
            mesh.ep,
            wraps=(*(in_pieces(self._model) if options.sequence_pieces > 1 else ()), *splitting.wraps),
            partial=frozenset(i for i, weight in enumerate(self._weights) if id(weight.original) in splitting.partial),
            num_pieces=options.sequence_pieces,
            ep_has_rows=mesh.ep > 1
            and whole is not None
            and not options.stashes_weights
            and whole.row_facts.kept_apart,
            splits_between_layers=mesh.pp > 1 or "sp" in options.parallel,
        )
        splits = [splitting.splits.get(id(weight.original)) for weight in self._weights]
        weights = [
            replace(weight, split=split, num_parts=mesh.size([split.axis])) if split else weight
            for weight, split in zip(self._weights, splits, strict=True)
        ]
        subject, batch = replace(self._subject(request), weights=weights, share=share), self._batch
        if request.expert_parts > 1:
            cut = CutExperts(self._model, weights, request.expert_parts)
            dtypes = {
                part: dtype for each, dtype in zip(cut.weights, subject.dtypes, strict=False) for part in each.parts
            }
            subject = replace(
                subject,
                weights=cut.weights,
                dtypes=[*subject.dtypes, *map(dtypes.__getitem__, sorted(dtypes))],
                cut=cut,
            )
        if (axes := share.row_axes(mesh)) and not self._listed:
            if self._rows.count is None:
                raise BatchError(f"The batch cannot be divided among ranks: {self._rows.obstacle}. Use pp or tp.")
            batch = self._rows.resized(math.ceil(self._rows.count / mesh.size(axes)))
        self._traces[key] = Traces(subject, batch, whole)
        return self._traces[key]

    def _subject(self, request: Request) -> Subject:
        precision = request.options.precision
        dtypes = weight_dtypes(self._model, self._weights, precision)
        return Subject(self._model, self._weights, dtypes, precision, self._loss_fn, target=_target(request))

    def _whole(self, request: Request) -> Traces:
        """The traces of the unsplit model on the batch's first two rows."""
        if (key := (request.options.precision, _target(request))) not in self._traces:
            batch = self._rows.resized(min(self._rows.count or 1, 2))
            self._traces[key] = Traces(self._subject(request), batch)
        return self._traces[key]

    def plan(self, options: Mapping[str, Any], *, hasty: bool = False) -> Plan:
        """The fastest plan that the search finds for these options, or if `hasty` the first. It is not verified yet."""
        request = replace(self.request(options), hasty=hasty)
        outcomes = self._layouts(request) if request.ranks.count > 1 else [self._tuned(request)]
        request, outcome = min(outcomes, key=lambda pair: pair[1].seconds)
        problem, share = outcome.problem, self.traces(request).subject.share
        row_axes = share.row_axes(request.options.mesh)
        if isinstance(self._listed, OwnMicroBatches):
            facts: RowFacts | None = RowFacts("sum")
        else:
            facts = self.traces(request).row_facts if row_axes or problem.num_in_step > 1 else None
            self._warn(request, None if self._listed or request.in_expectation else facts)
        if is_inexact := request.in_expectation and problem.num_in_step > 1:
            _log.warning(
                "The batch is split into %d micro-batches to fit. They draw other random numbers than the whole batch "
                "would, so the gradient keeps its expectation but not its bits.%s",
                problem.num_in_step,
                "" if facts and facts.kept_apart else " The balance loss is taken for each micro-batch alone.",
            )
        plan = Plan(
            model_type=type(self._model).__name__,
            options=request.options,
            hardware=request.hardware,
            budgets=request.fixed_budgets,
            parameters=problem.parameters,
            batch=self._bounds,
            takes_list=bool(self._listed),
            has_loss_fn=self._loss_fn is not None,
            groups=problem.groups,
            layers=tuple(costed.layer for costed in problem.layers),
            num_micro_batches=problem.num_in_step,
            micro_batches_per_pass=problem.num_micro_batches if problem.num_passes > 1 else None,
            split_is_exact=not is_inexact,
            row_axes=row_axes,
            loss_reduction=facts.reduction if facts else None,
            wraps=share.wraps,
            autocast=Autocast(torch.device(request.options.device)).dtype_name,
            loss_chunk_rows=problem.loss_chunk_rows,
            update_timing=outcome.update_timing,
            programs=outcome.programs,
            solver=outcome.solver,
        )
        shapes = self._shapes(request)
        return with_block_times(plan, problem, shapes.subject, shapes.micro_batch(problem.num_in_step))

    def _tuned(self, request: Request) -> tuple[Request, Outcome]:
        return with_fewest_parts(self._model, self._weights, request, self._tuned_as_cut)

    def _tuned_as_cut(self, request: Request) -> tuple[Request, Outcome]:
        """The best plan whose gradient is the whole batch's. If memory calls for it, the same expectation will do."""

        def best(request: Request) -> tuple[Request, Outcome]:
            return tuned(request, lambda candidate: self.search(candidate).best())

        relaxed = replace(request, in_expectation=True)
        if self._is_far_too_large(request) and self._may_split_in_expectation(request):
            return best(relaxed)
        try:
            return best(request)
        except DoesNotFit:
            if not self._may_split_in_expectation(request):
                raise
        return best(relaxed)

    def _is_far_too_large(self, request: Request) -> bool:
        """Whether a layer's workspace for the whole batch alone is over the budget, so that no search is needed."""
        traces = self.traces(request)
        if request.options.micro_batches != "auto" or not traces.rows:
            return False
        calls = traces.graph(frozenset(), traces.rows, lean=False).calls
        return max(call.backward.peak_bytes for call in calls) > max(request.budgets["device"] // 2, GIB)

    def _may_split_in_expectation(self, request: Request) -> bool:
        traces = self.traces(request)
        if request.options.micro_batches != "auto" or (traces.rows or 1) < 2 or traces.may_split:
            return False
        return traces.row_facts.kept_apart or (self._splits_balance and traces.keeps_rows_apart_but_for_balance)

    def _layouts(self, request: Request) -> Iterator[tuple[Request, Outcome]]:
        """Plan the most promising layouts of the ranks. One that may change the gradient is a last resort."""
        failures: list[LazyTrainError] = []
        planned: list[Candidate] = []
        has_long_pipeline = False
        num_rows = len(self._listed) if self._listed else self._rows.count or 1
        for candidate in candidates(request, self._whole(request), num_rows):
            limit = (math.inf, *_PROMISING, 0.0)[len(planned)]
            if planned and (candidate.exact < planned[0].exact or candidate.seconds > limit * planned[0].seconds):
                break
            if sum(isinstance(failure, DoesNotFit) for failure in failures) == _MOST_TOO_LARGE:
                break
            if has_long_pipeline and candidate.request.options.mesh.pp > 1:
                continue
            try:
                chosen, outcome = self._tuned(candidate.request)
            except (DoesNotFit, ModelError, OptionError) as error:
                failures.append(error)
                continue
            planned.append(candidate)
            has_long_pipeline |= outcome.problem.is_long_pipeline
            yield chosen, outcome
        if not planned:
            too_large = [failure for failure in failures if isinstance(failure, DoesNotFit)]
            none = OptionError(
                f"No layout of {request.ranks.count} ranks suits this model and batch. Use a larger batch."
            )
            raise min(
                too_large, key=lambda failure: failure.needs.get("device", math.inf), default=[*failures, none][0]
            )

    def _warn(self, request: Request, facts: RowFacts | None) -> None:
        options = request.options
        if options.mesh.tp > 1:
            split_model(self._model, options, request.ranks.tp_plan).warn()
        if facts and not facts.kept_apart:
            _log.warning(
                "The loss may mix the rows of a batch, as batch norm, a contrastive or balance loss, or a mean of its "
                "own does. If so, %s plain accumulation over the parts, whose losses are %s, and not the gradient of "
                "the whole batch.",
                "dp gives, as torch's DDP does," if options.mesh.dp > 1 else "micro-batches give",
                "added up" if facts.reduction == "sum" else "averaged",
            )
        if ProgramState(self._model, self._loss_fn).has_iterator:
            _log.warning(
                "loss_fn can reach an iterator. compile has called it several times, and cannot put back what it took "
                "from there. Make the iterator afresh, or put its items in the batch."
            )


def _target(request: Request) -> Target:
    device = request.options.device
    return Target(device, device == "cuda" and is_this_machine(request.hardware), request.budgets["device"])
