"""Fits one shape of a step into the budgets: as fast as it can go, or as small as it can get."""

import math
from collections.abc import Iterator
from dataclasses import replace

from lazytrain.compiler.cost.layers import make_problem
from lazytrain.compiler.cost.model import Prices
from lazytrain.compiler.cost.problem import Problem
from lazytrain.compiler.lowering.program import Packed
from lazytrain.compiler.planner.decisions import Limits
from lazytrain.compiler.planner.passes import MOST_IN_A_PASS
from lazytrain.compiler.planner.policies import POLICIES
from lazytrain.compiler.planner.shapes import Shape, Shapes
from lazytrain.compiler.request import Request
from lazytrain.compiler.trace.measurements import Work
from lazytrain.ir.base import TIERS, Tier
from lazytrain.system.sizes import MIB

# At 2^26, AdamW's moments would lie 2^28 bytes apart. Such addresses evict each other from the first cache of AMD's
# processors, and the host's update takes twice as long.
_MOST_CHUNK_NUMEL = {"cpu": 1 << 21, "cuda": 63 << 20}
_PACKING_TRIES = 5
# A thorough solve takes time with the square of the layers. These squares may add up to about this.
_EFFORT, _OVERDRAFT, _FEW_LAYERS = 1200, 4, 16
# While unpacking takes more than this share of the time, the workspace may take this much of what a layer leaves.
_UNPACKING_SHARE, _UNPACKING_WORKSPACE = 0.1, 0.7
# A pipeline then idles for less than a fifth of its time.
_MICRO_BATCHES_A_STAGE = 4


class Fitting:
    """Takes a shape through the stages: `problem` traces and costs it, and `pack` plans and lowers it."""

    def __init__(self, shapes: Shapes, request: Request) -> None:
        self._shapes, self._request = shapes, request
        self._options, self._budgets = request.options, request.budgets
        self._policy = POLICIES[self._options.policy]
        self.may_take_passes = not (self._options.parallel or self._policy.is_baseline)
        self._problems: dict[Shape, Problem] = {}
        self._effort = 0 if request.hasty else _EFFORT
        self.fewest = 1 if self._options.micro_batches == "auto" else self._options.micro_batches
        if self._options.micro_batches == "auto" and (num_stages := self._options.mesh.pp) > 1:
            enough = (count for count in shapes.counts if count >= _MICRO_BATCHES_A_STAGE * num_stages)
            self.fewest = next(enough, max(shapes.counts, default=1))

    def counts(self) -> list[int]:
        """The numbers of micro-batches to choose from, rising."""
        more = self._shapes.counts if self._options.micro_batches == "auto" else ()
        return [self.fewest, *(count for count in more if count > self.fewest)]

    def fewer_for_unpacking(self, whole: Problem, opened: frozenset[str], count: int) -> int | None:
        """Fewer micro-batches than `count`, if unpacking the weights for each of those would take too long."""
        calls = self._shapes.graph(Shape(opened, self.fewest)).calls
        nbytes = sum((call.forward.work + call.backward.work).unpacking_bytes for call in calls)
        seconds = whole.prices.seconds(Work(traffic_bytes=nbytes, unpacking_bytes=nbytes))
        largest = max(
            sum(whole.groups[index].nbytes("weights") for index in each.layer.groups) for each in whole.layers
        )
        room = _UNPACKING_WORKSPACE * (self._budgets["device"] - largest)
        workspace = self.fewest * whole.most_outside["device"].workspace_bytes
        options = [each for each in self.counts()[1:] if each <= count and workspace / each <= room]
        quick = [
            each for each in options if each * seconds <= _UNPACKING_SHARE * whole.compute_seconds * whole.num_passes
        ]
        chosen = max(quick, default=min(options, default=count))
        return chosen if chosen < count else None

    def lean_shapes(self, opened: frozenset[str]) -> Iterator[Shape]:
        """The shapes for a tight budget: those of one pass, and then a row at a time, which fits if any does."""
        counts = self.counts()
        if few := [count for count in counts if count <= MOST_IN_A_PASS or not self.may_take_passes]:
            yield from self._lean_passes([Shape(opened, count, lean=True) for count in reversed(few)])
        if self.may_take_passes and counts[-1] > 1:
            yield Shape(opened, counts[-1], lean=True, per_pass=1)

    def _lean_passes(self, shapes: list[Shape]) -> Iterator[Shape]:
        """Of ever fewer micro-batches: the smallest on the device, then the least split, for narrower gradients."""
        best = 0
        # More micro-batches have smaller workspaces, but each needs a thread and keeps its own tensors between layers.
        while best + 1 < len(shapes) and self.floor(shapes[best + 1]) <= 1.005 * self.floor(shapes[best]):
            best += 1
        yield shapes[best]
        if shapes[best + 1 :] and all(self.floor(shape) <= self._budgets["device"] for shape in shapes[best + 1 :]):
            yield shapes[-1]

    def floor(self, shape: Shape) -> int:
        """What the device needs before any weight is on it."""
        problem = self.problem(shape)
        saved = (min(cost.saved_bytes for cost in costed.modes.values()) for costed in problem.layers if costed.modes)
        return problem.most_outside["device"].peak_bytes + max(saved, default=0)

    def pack(
        self, problem: Problem, smallest: Tier | None, to_beat: float = math.inf, spare_share: float = 0.0
    ) -> list[Packed] | None:
        """Plan and lower every pipeline stage, or return None if one does not fit. The arguments are as in `Limits`."""
        stages = []
        for stage in problem.stages:
            if (packed := self._pack(stage, smallest, to_beat, spare_share)) is None:
                return None
            stages.append(packed)
        return stages

    def _pack(self, problem: Problem, smallest: Tier | None, to_beat: float, spare_share: float) -> Packed | None:
        """Plan and lower one stage. A policy counts only bytes, so its capacities shrink until the addresses fit."""
        capacities = self.capacities(problem)
        if any(capacity < 0 for tier, capacity in capacities.items() if tier != smallest):
            return None
        capacities |= {smallest: 0} if smallest else {}
        # The model's own files need no room on the disk.
        always = ("device", smallest, *["disk"] * any(group.in_source for group in problem.groups))
        usable = {tier: size for tier, size in capacities.items() if size > 0 or tier in always}
        effort = len(problem.passes) ** 2 if len(problem.passes) > _FEW_LAYERS else 1
        for attempt in range(_PACKING_TRIES):
            thorough = self._effort * _OVERDRAFT >= effort
            limits = Limits(dict(usable), smallest, spare_share, to_beat, thorough, self._request.hasty)
            if (decisions := self._policy.decide(problem, limits)) is None:
                return None
            self._effort -= effort
            packed = Packed(problem, decisions, capacities)
            over = {tier: size - capacities[tier] for tier, size in packed.arena_bytes.items() if tier != smallest}
            if max(over.values()) <= 0:
                return packed
            for tier in (tier for tier, excess in over.items() if excess > 0):
                usable[tier] = max(usable.get(tier, 0) - over[tier] - (capacities[tier] << attempt) // 64, 0)
        return None

    def capacities(self, problem: Problem) -> dict[Tier, int]:
        """What the budgets leave for the arenas. It is capped, so that a budget beyond all need changes no plan."""
        saved = sum(max((cost.saved_bytes for cost in costed.modes.values()), default=0) for costed in problem.layers)
        everything = 3 * problem.state_bytes + 2 * problem.num_micro_batches * saved + 16 * MIB
        everything += sum(group.nbytes("gathered") + group.nbytes("unreduced") for group in problem.own_groups.values())
        return {tier: min(self._budgets[tier] - problem.outside_arenas[tier].peak_bytes, everything) for tier in TIERS}

    def problem(self, shape: Shape) -> Problem:
        """Trace and cost a shape, once, with a size of chunk that suits the budgets."""
        if shape not in self._problems:
            subject, graph, options = self._shapes.subject, self._shapes.graph(shape), self._options
            layers = (graph.resident, *(call.weights for call in graph.calls))
            largest = max(sum(subject.weights[index].numel for index in weights) for weights in layers)
            most, tightest = _MOST_CHUNK_NUMEL[options.device], self._budgets["device"]
            if options.device == "cuda":  # chunks from the disk pass through the host
                tightest = min(tightest, self._budgets["host"] or tightest)
            chunk_numel = max(0 if shape.lean else min(most, tightest // 256), min(largest // 16, most), 1 << 14)
            # Only a shard of a chunk is updated, and NCCL needs no temporaries as large as the rest.
            chunk_numel *= options.mesh.dp if options.zero and options.device == "cuda" else 1
            per_pass = shape.per_pass or shape.num_micro_batches
            num_passes = math.ceil(shape.num_micro_batches / per_pass)
            prices = Prices(self._request.hardware, options.precision, per_pass, options.mesh, num_passes)
            problem = make_problem(subject, graph, options, prices, chunk_numel)
            self._problems[shape] = replace(problem, num_in_step=shape.num_micro_batches)
        return self._problems[shape]


def peak_bytes(stages: list[Packed], tier: Tier) -> int:
    return max(packed.arena_bytes[tier] + packed.problem.outside_arenas[tier].peak_bytes for packed in stages)
