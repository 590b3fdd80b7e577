"""The optimizer's ops: the norm of each group's gradient, the clip, and the update of each chunk.

Clipping needs the norm of the whole gradient, which is known only when backward ends. A plan may therefore defer a
chunk's update to the next step, just before its forward, where it overlaps with compute. A flush applies it sooner.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from lazytrain.ir.ops import Compute, Evict, Op, Recompute, Transfer
from lazytrain.ir.plan import Body, Plan
from lazytrain.optim.loss_scale import LossScale
from lazytrain.optim.method import derived_seed
from lazytrain.optim.piece import Piece, exact_dtype
from lazytrain.optim.rule import Hyperparameters
from lazytrain.runtime.distributed.rank_plan import RankPlan
from lazytrain.runtime.executor.assignment import Assignment
from lazytrain.runtime.executor.loss_weights import LossWeight
from lazytrain.runtime.executor.operands import Operands, PartViews
from lazytrain.runtime.executor.tiers import Tiers
from lazytrain.system.internals import foreach_norm, no_autocast, no_function_modes


@dataclass
class Step:
    """One step's gradient, on its way to the weights. A deferred update keeps it, for its learning rate and scale."""

    settings: Mapping[int, Hyperparameters]  # by parameter
    number: int
    loss_scale: float = 1.0  # backward starts from this
    resting: frozenset[int] = frozenset()  # the groups that get no gradient
    # The parameters that have a gradient, by group. The bytes of the others are stale.
    present: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    norms: dict[int, Tensor] = field(default_factory=dict)
    # For layers that were recomputed: whether they came out differently.
    differences: list[tuple[str, Tensor]] = field(default_factory=list)
    loss_weight: LossWeight = field(default_factory=LossWeight)  # of this replica's micro-batches so far
    is_last_pass: bool = True  # if not, the gradient is unfinished, and `norm` and `clip` do nothing
    excess: float = 1.0  # how many times too large several passes have made the gradient, beside the loss scale
    is_zero: bool = False  # the gradient counts as zero, whatever its buffers hold
    grad_norm: float = math.nan
    scale: float = 1.0  # the update multiplies the gradient by this, to clip it and undo the loss scale
    skipped: bool = False
    changed_weights: bool = False
    unrepeatable: str | None = None  # the first layer whose recompute came out differently


class Optimizer:
    """Executes the norm, clip and update ops, and remembers across steps which chunks are due for an update."""

    def __init__(self, rank_plan: RankPlan, tiers: Tiers) -> None:
        plan = self._plan = rank_plan.plan
        self.assignment = Assignment(rank_plan, tiers.slots)
        self.operands = Operands(rank_plan, tiers, self.assignment)
        self.num_steps = 0
        self._loss_scale = LossScale() if plan.options.numerics.scales_loss else None
        self._due: dict[tuple[int, int], Step] = {}
        self._step: Step | None = None
        self._idle: dict[str, tuple[frozenset[int], frozenset[str]]] = {}

    @property
    def pending(self) -> bool:
        return any(not step.skipped for step in self._due.values())

    def counters(self) -> dict[str, Any]:
        """All that a checkpoint needs beyond the state tensors, as JSON. No update may be pending."""
        loss_scale = {"loss_scale": asdict(self._loss_scale)} if self._loss_scale else {}
        return {"num_steps": self.num_steps, **loss_scale, **self.assignment.counters()}

    def restore_counters(self, counters: Mapping[str, Any]) -> None:
        """Take up a checkpoint's counters. Call it before the state tensors are filled: it decides which exist."""
        self.num_steps = counters["num_steps"]
        if self._loss_scale and "loss_scale" in counters:
            self._loss_scale = LossScale(**counters["loss_scale"])
        self.assignment.restore(counters)
        self.operands.forget()

    def begin(self, settings: Mapping[int, Hyperparameters], flush: Callable[[], None]) -> Step:
        """Start a step. Before a switch of phase, `flush` applies pending updates, so that no body spans two phases."""
        if self.assignment.switch_due(self.num_steps):
            flush()
            self.assignment.switch(self.num_steps)
            self.operands.forget()
        loss_scale = self._loss_scale.value if self._loss_scale else 1.0
        self._step = Step(settings, self.num_steps, loss_scale, self.assignment.resting)
        return self._step

    def idle_transfers(self, body: Body) -> frozenset[str]:
        """The ids of the body's transfers that have nothing to move in this phase."""
        if not (resting := self.assignment.resting):
            return frozenset()
        if body.name not in self._idle or self._idle[body.name][0] != resting:
            self._idle[body.name] = resting, idle_transfers(self._plan, body, resting)
        return self._idle[body.name][1]

    def execute(self, op: Compute) -> None:
        # The compute lane gets here from inside the model's code, under whatever that has switched on. No operand
        # needs a gradient, so autograd records nothing.
        with no_function_modes(), no_autocast():
            if op.group in self.assignment.resting:
                return
            if op.action == "update":
                self._update(op, op.group or 0, op.chunk or 0)
            elif not (self._step and self._step.is_last_pass):
                return
            elif op.action == "norm":
                self._norm(op, op.group or 0, self._step)
            else:
                self._clip(self._step)

    def _norm(self, op: Compute, index: int, step: Step) -> None:
        """Measure a group's gradients, and mark its chunks as due for an update."""
        group, parts = self._plan.groups[index], self.operands.of_norm(op)
        # Whether other ranks had a gradient is not known before the all-reduce of the norms, which counts the step.
        summed_later = self._plan.options.parallel and not self._plan.options.stashes_weights
        present = [parameter for parameter in parts if group.summed_over or parameter in step.present[index]]
        if group.zero:
            norms = [torch.linalg.vector_norm(torch.stack(_norms(parts[parameter]))) for parameter in present]
        else:
            norms = _norms([parts[parameter][0] for parameter in present]) if present else []
        for parameter, norm in zip(present, norms, strict=True):
            step.norms[parameter] = norm
            self.assignment.counts[parameter] += not summed_later
        self._due.update({(index, chunk): step for chunk in range(group.num_chunks)})

    def _clip(self, step: Step) -> None:
        """Find the gradient's scale, bit for bit as `clip_grad_norm_` does, and whether to skip the step."""
        norms = [step.norms[parameter] for parameter in sorted(step.norms)]
        total = torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())
        total /= step.loss_scale * step.excess
        step.grad_norm = total.item()
        if (limit := self._plan.options.max_grad_norm) is not None:
            step.scale = torch.clamp(limit / (total + 1e-6), max=1.0).item()
        step.scale /= step.loss_scale * step.excess
        if self._loss_scale and not step.skipped:
            self._loss_scale = self._loss_scale.after(overflowed=not math.isfinite(step.grad_norm))
        if step.differences:
            flags = torch.stack([flag for _, flag in step.differences]).tolist()
            step.unrepeatable = next(
                (name for (name, _), flag in zip(step.differences, flags, strict=True) if flag), None
            )
        step.skipped |= step.unrepeatable is not None or not math.isfinite(step.grad_norm)
        if step.skipped:
            for parameter in step.norms:
                self.assignment.counts[parameter] -= 1
        elif norms and self.assignment.keeps_scores:
            values = (norm * step.scale for norm in torch.stack(norms).tolist())
            self.assignment.observe(dict(zip(sorted(step.norms), values, strict=True)))
        self.num_steps += not step.skipped
        step.norms, step.differences = {}, []

    def _update(self, op: Compute, index: int, chunk: int) -> None:
        group, step = self._plan.groups[index], self._due.pop((index, chunk), None)
        operands = self.operands.of_update(op)
        if step and step.is_zero:
            operands.gradients.zero_()
        present = step.present[index] if step and not step.skipped else ()
        for rule, parts in operands.by_rule:
            pieces = defaultdict[int, list[Piece]](list)  # by their settings
            for views in parts:
                if step and views.part.parameter in present:
                    pieces[id(step.settings[views.part.parameter])].append(self._piece(views, step, group.master))
                elif group.master and views.master is not None:
                    # A plan need not have loaded the old 16-bit copy.
                    views.weights.copy_(views.master)
            for alike in pieces.values():
                assert step is not None
                step.changed_weights = True
                rule.apply(alike, step.settings[alike[0].parameter])
        if step and self._plan.options.stashes_weights and chunk == group.num_chunks - 1:
            step.present[index].clear()

    def _piece(self, views: PartViews, step: Step, lasting_master: bool) -> Piece:
        """Gather what an update rule needs for the part of one parameter that lies in a chunk."""
        part, weights, gradients, master, state = views
        count = self.assignment.counts[part.parameter]
        if count == 1:  # the first step under this rule: the bytes may hold another parameter's state
            for row in state:
                row.zero_()
            if master is not None and not lasting_master:
                master.copy_(weights)
        rounds = master is None or (not lasting_master and self.assignment.switch_due(step.number + 1))
        seed = derived_seed(step.number, part.parameter) if rounds and weights.itemsize == 2 else 0
        if master is None:
            return Piece(weights, gradients, state, count, step.scale, None, part.start, seed, False, part.parameter)
        return Piece(master, gradients, state, count, step.scale, weights, part.start, seed, rounds, part.parameter)


def _norms(gradients: list[Tensor]) -> list[Tensor]:
    """The L2 norm of each of these tensors of one dtype, computed in its `exact_dtype`."""
    exact = exact_dtype(gradients[0].dtype)
    if gradients[0].dtype == exact or not gradients[0].is_cpu:
        return list(foreach_norm(gradients, 2, exact))

    def squared(piece: Tensor) -> Tensor:
        return (wide := piece.to(exact)).dot(wide)

    # A CPU's own norm would convert each tensor whole, and then sum on one core.
    return [torch.stack([squared(piece) for piece in g.view(-1).split(1 << 17)]).sum().sqrt() for g in gradients]


def idle_transfers(plan: Plan, body: Body, resting: Set[int]) -> frozenset[str]:
    """Find the transfers that serve nothing while the `resting` groups get no gradient.

    They only feed a backward that is never reached, or write back unchanged weights. This is dead code elimination:
    going through the ops in reverse, it tracks the regions that something still reads.
    """
    trained = {index for index, group in enumerate(plan.groups) if group.trainable} - resting
    first = next((index for index, layer in enumerate(plan.layers) if trained.intersection(layer.groups)), 0)

    def is_absent(op: Op) -> bool:
        match op:
            case Compute(action="backward" | "decode") | Recompute(target="internals"):
                return (op.layer or 0) < first
            case Compute(action="update" | "norm"):
                return op.group in resting
        return isinstance(op, Evict)

    buffers = plan.programs[0].buffers
    evicted = {region for op in body.ops if isinstance(op, Evict) for region in op.writes}
    unchanged = {b.home for b in buffers if b.role == "weights" and b.group in resting} - evicted
    needed = {buffer.home for buffer in buffers}
    idle = set()
    for op in reversed(body.ops):
        if isinstance(op, Transfer) and (op.writes[0] not in needed or op.writes[0] in unchanged):
            idle.add(op.id)
        elif not is_absent(op):
            needed.difference_update(op.writes)
            needed.update(op.reads)
    return frozenset(idle)
