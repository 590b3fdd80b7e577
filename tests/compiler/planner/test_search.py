"""What the search promises over random machines and budgets. Plans are made and verified here, and not run."""

import functools
import random

import pytest

from lazytrain import DoesNotFit
from lazytrain.compiler.api import Compiler
from lazytrain.compiler.request import BUDGET_OPTIONS
from lazytrain.ir.verify import verify
from lazytrain.system.sizes import GIB, MIB
from tests.support import plans
from tests.support.large_stack import large_stack


@functools.cache
def compiler_for(depth=5, rows=8):
    return Compiler(*large_stack(depth, rows))


def random_machine(seed):
    draw = random.Random(seed)

    def around(rate):
        return rate * 10 ** draw.uniform(-1, 1)

    rates = {name: around(1e10) for name in ("upload_rate", "download_rate", "device_update_rate")}
    rates |= {name: around(2e9) for name in ("disk_read_rate", "disk_write_rate", "host_update_rate")}
    hardware = plans.changed(plans.hardware(draw.choice(["cpu", "cuda"])), fp32_flops=around(2e13), **rates)
    return {
        "hardware": hardware,
        "device_memory": draw.randint(900, 2600) * MIB,
        "host_memory": draw.randint(2700, 3600) * MIB,
        "disk": draw.choice([0, 8 * GIB]),
        "max_grad_norm": draw.choice([1.0, None]),
    }


def verified(options, compiler=None):
    plan = (compiler or compiler_for()).plan(options)
    verify(plan)
    return plan


@pytest.mark.sweep(6)
@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 100))])
def test_ours_is_never_slower_than_a_baseline(seed):
    options = random_machine(seed)
    ours = verified(options)
    for policy in ("paper", "megatrain"):
        assert ours.step_seconds <= verified(options | {"policy": policy}).step_seconds


def test_with_room_for_everything_a_cpu_moves_and_recomputes_nothing():
    plan = verified({"hardware": plans.hardware("cpu"), "device_memory": 64 * GIB})
    assert {op.kind for op in plans.ops_of(plan)} == {"compute", "evict"}
    assert (plan.num_micro_batches, plan.peak_bytes["host"], plan.peak_bytes["disk"]) == (1, 0, 0)


def test_a_cpu_does_not_reach_the_disk_through_a_host_tier_that_it_is_given():
    options = {"hardware": plans.hardware("cpu"), "device_memory": "1GiB", "state_home": "disk"}
    ops = plans.ops_of(verified(options | {"host_memory": "256MiB"}))
    assert ("disk", "device") in {(op.reads[0].tier, op.writes[0].tier) for op in ops if op.kind == "transfer"}


def test_one_problem_gives_one_plan():
    first, second = (verified(random_machine(3)) for _ in range(2))
    assert first.programs == second.programs


def test_a_crowded_device_gets_micro_batches():
    options = {"hardware": plans.hardware("cuda"), "device_memory": "1.5GiB"}
    assert verified(options, compiler_for(rows=32)).num_micro_batches > 1


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("kind", "budgets", "policy", "tiers"),
    [
        pytest.param("cuda", (100, 8192, 8192), "optimal", {"device"}, marks=pytest.mark.slow),
        ("cpu", (100, 0, 8192), "optimal", {"device"}),
        pytest.param("cuda", (800, 300, 0), "optimal", {"device", "host", "disk"}, marks=pytest.mark.slow),
        pytest.param("cpu", (700, 0, 300), "optimal", {"device", "host", "disk"}, marks=pytest.mark.slow),
        ("cuda", (100, 8192, 0), "paper", {"device"}),
        ("cuda", (2048, 1000, 0), "megatrain", {"host"}),
    ],
)
def test_needs_are_the_smallest_budgets_to_within_five_percent(kind, budgets, policy, tiers):
    options = {name: size * MIB for name, size in zip(BUDGET_OPTIONS.values(), budgets, strict=True)}
    options |= {"hardware": plans.hardware(kind), "policy": policy}
    compiler = compiler_for(depth=3, rows=2)
    with pytest.raises(DoesNotFit) as refusal:
        compiler.plan(options)
    assert set(refusal.value.needs) == tiers
    for tier, nbytes in refusal.value.needs.items():
        assert f"{BUDGET_OPTIONS[tier]} to {-(-nbytes // MIB)}MiB" in str(refusal.value)
        assert verified(options | {BUDGET_OPTIONS[tier]: nbytes}, compiler).peak_bytes[tier] <= nbytes
        with pytest.raises(DoesNotFit):
            compiler.plan(options | {BUDGET_OPTIONS[tier]: int(0.95 * nbytes)})


def test_the_error_does_not_advise_to_free_the_micro_batches_that_a_list_pins():
    model, batch = large_stack(3, 2)
    options = {"hardware": plans.hardware("cuda"), "device_memory": "10MiB", "micro_batches": 2}
    with pytest.raises(DoesNotFit, match="leave micro_batches to the compiler"):
        Compiler(model, batch).plan(options)
    with pytest.raises(DoesNotFit, match=r"use shorter rows or a smaller batch\.$"):
        Compiler(model, [batch, batch]).plan(options)


def test_when_no_one_budget_is_enough_the_error_says_so():
    options = {"hardware": plans.hardware("cuda"), "device_memory": "10MiB", "host_memory": "1MiB", "disk": 0}
    with pytest.raises(DoesNotFit, match="No one budget is enough alone") as refusal:
        compiler_for(depth=3, rows=2).plan(options)
    assert refusal.value.needs == {}
