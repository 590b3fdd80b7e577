import pytest

import lazytrain
from lazytrain.finetune.drift import drifted, read_step, seconds_at
from lazytrain.runtime.executor.interpreter import Executed
from tests.support import plans

PLAN_OPTIONS = ("unclipped", "cpu")


def measured(disk=1.0, compute=1.0, fill=1.0):
    """After five steps in which the disk and the cores are so many times slower, on a batch that is `fill` as large."""
    plan = plans.compiled(*PLAN_OPTIONS)
    buffers, hardware = {buffer.id: buffer for buffer in plan.programs[0].buffers}, plan.hardware
    executed, moved = [], {}
    for op in plans.ops_of(plan, "step"):
        seconds = op.seconds * compute * (fill if op.kind == "compute" and op.action in ("forward", "backward") else 1)
        if op.kind == "transfer":
            buffer = buffers[op.reads[0].buffer]
            moved[op.id] = buffer.nbytes * (fill if buffer.role == "activations" else 1)
            seconds = hardware.transfer_seconds + disk * moved[op.id] / hardware.disk_read_rate
        executed.append(Executed(op, 0.0, seconds))
    return drifted([read_step(executed, moved, fill, hardware)] * 5, hardware)


@pytest.mark.parametrize(
    "state",
    [
        {},
        {"disk": 1.8},
        {"fill": 0.05},
        {"compute": 6},
        {"disk": 6, "compute": 6},
        {"disk": 6, "compute": 6, "fill": 0.1},
    ],
    ids=str,
)
def test_a_busy_machine_and_short_batches_are_no_drift(state):
    assert measured(**state) is None


@pytest.mark.parametrize(
    ("state", "slowdown"),
    [({"disk": 10}, 10), ({"disk": 10, "fill": 0.1}, 10), ({"disk": 10, "compute": 2}, 5), ({"disk": 0.25}, 0.25)],
    ids=str,
)
def test_the_disk_is_measured_beside_the_cores(state, slowdown):
    hardware = measured(**state)
    assert hardware.disk_read_rate == pytest.approx(plans.RATES["disk_read_rate"] / slowdown)
    assert hardware.disk_write_rate == pytest.approx(plans.RATES["disk_write_rate"] / slowdown)


def test_a_plan_is_repriced_as_the_compiler_prices_it():
    slow = measured(disk=10)
    # With a host tier, the compiler would take the activations off the slow disk.
    priced = lazytrain.compile(*plans.subject(), hardware=slow, host_memory=0, **plans.PINS["unclipped"])
    assert seconds_at(plans.compiled(*PLAN_OPTIONS), slow) == pytest.approx(priced.step_seconds, rel=0.05)
