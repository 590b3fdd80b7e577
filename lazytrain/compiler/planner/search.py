"""Tries the shapes of a step under a policy, and keeps the fastest plan that fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

from lazytrain.compiler.cost.problem import STATE_ROLES, Problem
from lazytrain.compiler.lowering.program import Packed
from lazytrain.compiler.planner.fitting import Fitting, peak_bytes
from lazytrain.compiler.planner.passes import FEW, MOST_IN_A_PASS, halvings, sizes_to_try
from lazytrain.compiler.planner.policies import POLICIES
from lazytrain.compiler.planner.shapes import Shape, Shapes
from lazytrain.compiler.request import BUDGET_OPTIONS, Request
from lazytrain.errors import DoesNotFit, OptionError
from lazytrain.ir.base import TIERS, Tier
from lazytrain.ir.plan import Program, Solver, UpdateTiming, seconds_of_step
from lazytrain.ir.slots import placed_bytes
from lazytrain.system.sizes import GIB, MIB, format_size, round_up

# Micro-batches are tried once the workspace takes more of the device than this. A CPU pays for their threads.
_WORKSPACE_SHARE = {"cpu": 0.3, "cuda": 0.125}
# Micro-batches must bring the time under this share. The costs leave out that small kernels run less efficiently.
_WORTHWHILE = 0.995
_SPARE_SHARE, _WORTH_FILLING = 0.04, 0.97
_NEEDS_STEP = 0.95
_WORTH_NO_WEAR = 1.15
_HASTY_CROWDING = 4
_LARGE_STATE_BYTES = 8 * GIB
_PINS = ("activations", "state_home")


@dataclass(frozen=True)
class Outcome:
    """A lowered candidate for the plan, with one `Packed` and one program for each pipeline stage."""

    stages: list[Packed]
    programs: tuple[Program, ...]

    @property
    def problem(self) -> Problem:
        return self.stages[0].problem

    @property
    def update_timing(self) -> UpdateTiming:
        return self.stages[0].decisions.update_timing

    @property
    def solver(self) -> Solver:
        """The solver's record for the stage with the widest gap."""
        solvers = [packed.decisions.solver for packed in self.stages]
        return max(solvers, key=lambda solver: math.inf if solver.gap is None else solver.gap)

    @cached_property
    def seconds(self) -> float:
        return seconds_of_step(self.programs, self.problem.num_passes, self.problem.options.device)


class Search:
    """The search for one request, over cuts of the model, numbers of micro-batches and rival policies."""

    def __init__(self, shapes: Shapes, request: Request) -> None:
        self._shapes, self._request = shapes, request
        self._options, self._budgets = request.options, request.budgets
        self._policy = POLICIES[self._options.policy]
        self._fitting = Fitting(shapes, request)
        self._has_many_parts = False  # the baselines take a step in one pass
        self._pins = [name for name in _PINS if getattr(self._options, name) != "auto"]
        if self._pins and self._policy.is_baseline:
            raise OptionError(f"policy={self._options.policy!r} fixes {self._pins[0]} itself. Leave one of them out.")
        count = self._options.micro_batches
        if count != "auto" and count > shapes.rows:
            whose = "each rank's" if self._options.parallel else "the batch's"
            raise OptionError(f"micro_batches={count} is more than {whose} {shapes.rows} rows. Lower it.")

    def best(self) -> Outcome:
        """The fastest plan found. The baselines compete too, since they can drop layer inputs and our MILP cannot."""
        best, needs = self._own()
        self._has_many_parts = (best.problem.num_in_step if best else self._fitting.fewest) > MOST_IN_A_PASS
        for rival in () if best and self._request.hasty else self._rivals(_seconds(best)):
            outcome, its_needs = rival._own()
            best = min(best, outcome, key=_seconds)
            needs |= {tier: min(size, needs.get(tier, size)) for tier, size in its_needs.items()}
        if best is None:
            raise DoesNotFit(self._explain(needs), {str(tier): size for tier, size in needs.items()})
        return self._without_writes(best) or best

    def _without_writes(self, fastest: Outcome) -> Outcome | None:
        """A plan that only reads the disk, if most weights are frozen and it is nearly as fast. Writes wear a drive."""
        problem = fastest.problem
        in_source = sum(group.nbytes("weights") for group in problem.own_groups.values() if group.in_source)
        is_pinned = self._options.state_home == "disk" or problem.options.policy != "optimal"
        if is_pinned or 2 * in_source < problem.state_bytes or not peak_bytes(fastest.stages, "disk"):
            return None
        search = Search(self._shapes, replace(self._request, budgets={**self._budgets, "disk": 0}))
        outcome = search.fastest(problem, most_seconds := _WORTH_NO_WEAR * fastest.seconds)
        return outcome if _seconds(outcome) <= most_seconds else None

    def _rivals(self, seconds: float) -> Iterator["Search"]:
        """The baselines that might beat this time."""
        if self._policy.is_baseline or self._pins or self._options.parallel or self._has_many_parts:
            return
        whole = self._fitting.problem(Shape(frozenset(), self._fitting.fewest))
        for name, policy in POLICIES.items():
            if (
                policy.is_baseline
                and whole.state_bytes <= self._budgets["host"]
                and policy.least_seconds(whole) < seconds
            ):
                options = self._options.model_copy(update={"policy": name})
                yield Search(self._shapes, replace(self._request, options=options))

    def _own(self) -> tuple[Outcome | None, dict[Tier, int]]:
        """This policy's fastest plan at the coarsest cut that has one, or else the budget that each tier needs."""
        needs: dict[Tier, int] = {}
        cuts = []
        whole = self._whole(frozenset())
        # Beside so much state, the few percent that other shapes and a closer search could save are not worth minutes.
        is_large = self._request.hasty or whole.state_bytes > _LARGE_STATE_BYTES
        if is_large and _stored_bytes(whole) > sum(self._budgets.values()) and (needs := self._needs_of(whole)):
            return None, needs
        for opened in self._shapes.cuts(self._fitting.fewest):
            if outcome := self._any_shape(opened):
                return outcome, {}
            cuts.append(opened)
            # The last resort is the plan that is smallest in one tier. If it does not fit, it shows what is needed.
            before = dict(needs)
            for shape, tier in product(self._fitting.lean_shapes(opened), TIERS):
                if packed := self._fitting.pack(self._fitting.problem(shape), tier):
                    peak = peak_bytes(packed, tier)
                    if peak <= self._budgets[tier]:
                        return self._outcome(packed), {}
                    needs[tier] = min(peak, needs.get(tier, peak))
            if before and needs == before:
                break
        return None, {tier: size if is_large else self._shrunk(tier, size, cuts) for tier, size in needs.items()}

    def _whole(self, opened: frozenset[str]) -> Problem:
        """The problem of the fewest micro-batches."""
        many = self._fitting.may_take_passes and self._fitting.fewest > FEW
        return self._fitting.problem(Shape(opened, self._fitting.fewest, per_pass=1 if many else None))

    def _needs_of(self, problem: Problem) -> dict[Tier, int]:
        hasty = Fitting(self._shapes, replace(self._request, hasty=True))
        return {tier: peak_bytes(packed, tier) for tier in TIERS if (packed := hasty.pack(problem, tier))}

    def _shrunk(self, tier: Tier, size: int, cuts: list[frozenset[str]]) -> int:
        """Lower a tier's reported need while a plan still fits, since the one with the fewest bytes may pack badly."""
        while (smaller := int(_NEEDS_STEP * size)) > self._budgets[tier]:
            search = Search(self._shapes, replace(self._request, budgets={**self._budgets, tier: smaller}))
            if not any(map(search._any_shape, cuts)):
                break
            size = smaller
        return size

    def _any_shape(self, opened: frozenset[str]) -> Outcome | None:
        if outcome := self._at_cut(opened):
            return outcome
        outcomes = (self.fastest(self._fitting.problem(shape)) for shape in self._fitting.lean_shapes(opened))
        return next(filter(None, outcomes), None)

    def _at_cut(self, opened: frozenset[str]) -> Outcome | None:
        """Plan the whole batch, and micro-batches if its workspace crowds the device. The likelier one goes first."""
        fewest, whole = self._fitting.fewest, self._whole(opened)
        room = _WORKSPACE_SHARE[self._options.device] * self._budgets["device"]
        crowding = whole.most_outside["device"].workspace_bytes / max(room, 1)

        def in_parts(to_beat: float) -> Outcome | None:
            if crowding <= 1 or self._policy.least_seconds(whole) >= to_beat:
                return None
            counts = self._fitting.counts()[1:]
            enough = [count for count in counts if count >= crowding * self._fitting.fewest] or counts[-1:]
            fewer = self._fitting.fewer_for_unpacking(whole, opened, enough[0]) if enough else None
            outcome = self._in_passes(opened, fewer, to_beat) if fewer else None
            return outcome or (self._from_count(opened, enough, to_beat) if enough else None)

        if self._policy.is_baseline or whole.is_long_pipeline:
            return self.fastest(whole) or in_parts(math.inf)
        if self._request.hasty:  # micro-batches take further traces, and a batch that fills the device is slow
            at_once = partial(self._in_passes, opened, fewest, math.inf)
            return (at_once() or in_parts(math.inf)) if crowding <= _HASTY_CROWDING else in_parts(math.inf) or at_once()
        if crowding > 2:  # the first plan's time is a bound that lets the second solve give up early
            parts = in_parts(math.inf)
            unsplit = self._in_passes(opened, fewest, _seconds(parts) / _WORTHWHILE)
        else:
            unsplit = self._in_passes(opened, fewest, math.inf)
            parts = in_parts(_seconds(unsplit) * _WORTHWHILE)
        return parts if _seconds(parts) < _seconds(unsplit) * _WORTHWHILE else unsplit

    def _from_count(self, opened: frozenset[str], counts: list[int], to_beat: float) -> Outcome | None:
        """Plan the first of these numbers of micro-batches, and for a large update on a GPU some higher ones too.

        Smaller micro-batches can keep their activations on the device, until their kernels get too short.
        """
        best = self._in_passes(opened, counts[0], to_beat)
        is_large = self._options.device == "cuda" and self._fitting.may_take_passes and counts[0] >= FEW
        for count in counts[2::2] if is_large and not self._request.hasty else ():
            goal = min(to_beat, _seconds(best) * _WORTH_FILLING)
            if best and self._policy.least_seconds(best.problem) >= goal:
                break
            if self._policy.least_seconds(self._fitting.problem(Shape(opened, count, per_pass=1))) >= goal:
                break
            best = min(best, self._in_passes(opened, count, goal), key=_seconds)
        return best

    def _in_passes(self, opened: frozenset[str], total: int, to_beat: float) -> Outcome | None:
        """The fastest plan for `total` micro-batches, over a few numbers of them in each pass."""

        def problem(size: int) -> Problem:
            return self._fitting.problem(Shape(opened, total, per_pass=None if size == total else size))

        if total == 1 or not self._fitting.may_take_passes:
            return self.fastest(problem(total), to_beat)
        best, sizes = None, sizes_to_try(problem(1), total, self._budgets)
        for size in sizes[:1] if self._request.hasty else sizes:
            goal = min(to_beat, _seconds(best) * _WORTH_FILLING)
            if not (best and (self._policy.least_seconds(problem(size)) >= goal or (self._pins and total <= FEW))):
                outcome = self.fastest(problem(size), goal)
                best = outcome if _seconds(outcome) < _seconds(best) * _WORTH_FILLING else best
        fallbacks = (*sizes[1:] * self._request.hasty, *halvings(total, min(sizes)))
        for size in fallbacks if to_beat == math.inf else ():
            best = best or self.fastest(problem(size))
        return best

    def fastest(self, problem: Problem, to_beat: float = math.inf) -> Outcome | None:
        """The fastest plan for one problem. None if nothing fits, or a bound shows that nothing beats `to_beat`.

        It plans with a little of the device left free, and then with all of it if that may be faster. In a device that
        is filled to the last byte, transfers wait for addresses. Yet the memory may be worth more.
        """
        best = None
        for spare_share in (0.0,) if self._policy.is_baseline else (_SPARE_SHARE, 0.0):
            if packed := self._fitting.pack(problem, None, to_beat, spare_share):
                best = min(best, self._outcome(packed), key=_seconds)
                to_beat = min(to_beat, _seconds(best) * _WORTH_FILLING)
            is_enough = self._request.hasty or problem.is_long_pipeline
            if best and (is_enough or self._policy.least_seconds(problem) >= to_beat):
                break
        return best

    def _outcome(self, stages: list[Packed]) -> Outcome:
        return Outcome(stages, tuple(packed.program(self._fitting.capacities(packed.problem)) for packed in stages))

    def _explain(self, needs: dict[Tier, int]) -> str:
        budgets = ", ".join(f"{BUDGET_OPTIONS[tier]}={format_size(self._budgets[tier])}" for tier in TIERS)
        raises = [
            f"{BUDGET_OPTIONS[tier]} to {round_up(needs[tier], MIB) // MIB}MiB" for tier in TIERS if tier in needs
        ]
        remedy = f"Raise {' or '.join(raises)}" if raises else "No one budget is enough alone: raise several"
        pins = [*self._pins, *["micro_batches"] * (self._options.micro_batches != "auto" and not self._request.listed)]
        pins += ["policy"] * self._policy.is_baseline
        freed = f", or leave {' and '.join(pins)} to the compiler" if pins else ""
        stored, room = _stored_bytes(self._whole(frozenset())), sum(self._budgets.values())
        if stored > room:
            obstacle = f"Its training state alone takes {format_size(stored)}, whatever the batch. "
            other = "train fewer weights or take a leaner optimizer"
        elif set(needs) == {"device"} and not pins:
            obstacle, other = "The device cannot hold the work of one layer. ", "use shorter rows or a smaller batch"
        else:
            obstacle, other = "", "use a smaller batch"
        return f"The model does not fit in {budgets}. {obstacle}{remedy}, or {other}{freed}."


def _stored_bytes(problem: Problem) -> int:
    """The weights, optimizer state and waiting gradients that the tiers must hold together between two steps."""
    roles = STATE_ROLES if problem.update_timing == "next_forward" else ("weights", "state")
    groups = [group for group in problem.own_groups.values() if not group.in_source]
    return placed_bytes([(group, role, "disk") for group in groups for role in roles])


def _seconds(outcome: Outcome | None) -> float:
    return outcome.seconds if outcome else math.inf
