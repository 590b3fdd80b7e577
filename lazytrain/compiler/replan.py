"""Replans a step for a new hardware profile, keeping everything that decides the bits of its result."""

from dataclasses import replace

from torch import nn

from lazytrain.compiler.api import Compiler
from lazytrain.compiler.cost.block_times import with_block_times
from lazytrain.compiler.cost.problem import Problem
from lazytrain.compiler.planner.fitting import Fitting
from lazytrain.compiler.planner.search import Search
from lazytrain.compiler.planner.shapes import Shape, Shapes
from lazytrain.compiler.request import Request, free_budget
from lazytrain.errors import PlanError
from lazytrain.hooks.batches import Batch, describe
from lazytrain.ir.base import TIERS, Tier
from lazytrain.ir.hardware import Hardware
from lazytrain.ir.plan import Plan
from lazytrain.ir.verify import verify
from lazytrain.system import heap


def replan(model: nn.Module, example: Batch, plan: Plan, hardware: Hardware) -> Plan | None:
    """The fastest plan on `hardware` that has `plan`'s budgets and gives the same weights, bit for bit.

    The solver may find none where the budgets leave no choice.
    """
    if not may_replan(plan):
        return None
    with heap.bounded():
        if new := _plan(plan, Compiler(model, example), hardware):
            # A plan from a file may be for a larger batch than the example, but the new one is sized for the example.
            new = new.model_copy(update={"batch": describe(example)})
            verify(new)
    heap.give_back()
    return new


def may_replan(plan: Plan) -> bool:
    """Whether replanning is exact: with lossy compression, what the solver compresses changes the gradient."""
    # A plan for several ranks is never replanned.
    return plan.options.compress_activations in ("lossless", "none") and not plan.options.parallel


def _plan(plan: Plan, compiler: Compiler, hardware: Hardware) -> Plan | None:
    fixed = plan.budgets
    budgets = {tier: fixed[tier] if tier in fixed else free_budget(tier, hardware.device, fixed) for tier in TIERS}
    # A plan's options hold what the compiler chose for the optimizer, such as the share that is quantised.
    request = Request(plan.options, hardware, budgets, fixed, expert_parts=plan.num_expert_parts)
    traces = compiler.traces(request)
    shapes = Shapes(traces, traces.rows or 1)
    problem = replace(_same_problem(plan, Fitting(shapes, request)), update_sites=_update_sites(plan))
    if (outcome := Search(shapes, request).fastest(problem)) is None:
        return None
    changes = {
        "hardware": hardware,
        "groups": problem.groups,
        "layers": tuple(costed.layer for costed in problem.layers),
    }
    changes |= {"update_timing": outcome.update_timing, "programs": outcome.programs, "solver": outcome.solver}
    new = plan.model_copy(update=changes)
    if _update_sites(new) != problem.update_sites:
        return None
    return with_block_times(new, problem, shapes.subject, shapes.micro_batch(problem.num_in_step))


def _same_problem(plan: Plan, fitting: Fitting) -> Problem:
    """Rebuild the problem with the plan's cut, micro-batches, chunks of the loss and chunks of the update."""
    paths = [layer.path.split(".") for layer in plan.layers]
    opened = frozenset(".".join(path[:depth]) for path in paths for depth in range(1, len(path)))
    for lean in (False, True):
        problem = fitting.problem(Shape(opened, plan.num_micro_batches, lean, plan.micro_batches_per_pass))
        if (
            problem.loss_chunk_rows == plan.loss_chunk_rows
            and [costed.layer.name for costed in problem.layers] == [layer.name for layer in plan.layers]
            and [(g.members, g.bounds) for g in problem.groups] == [(g.members, g.bounds) for g in plan.groups]
        ):
            return problem
    raise PlanError("The compiler would now cut this model differently, which could change the result's last bits.")


def _update_sites(plan: Plan) -> tuple[Tier, ...]:
    """Where each group must still be updated, since a GPU rounds differently from its host."""
    if plan.options.device == "cpu":  # both sites run the same kernel
        return ()
    ops = plan.programs[0].body("step").ops
    on_host = {op.group for op in ops if op.kind == "compute" and op.lane == "host_update"}
    return tuple("host" if index in on_host else "device" for index in range(len(plan.groups)))
