import pytest

from lazytrain.compiler.lowering.contention import slowed_by_disk
from lazytrain.ir.ops import Transfer
from tests.support import plans


@pytest.mark.parametrize(
    ("kind", "drag", "seconds", "lost"),
    [("cpu", 0.1, 10, 0.21), ("cpu", 0, 10, 0.01), ("cpu", 0.1, 1, 0.105), ("cuda", 0, 10, 0)],
)
def test_compute_loses_the_drag_and_the_fixed_time_of_the_transfers_beside_it(kind, drag, seconds, lost):
    plan = plans.compiled("unclipped", "cpu")
    read = plans.changed(plans.find(plan, Transfer, lane="disk"), seconds=2, after=())
    forward = plans.changed(plans.find(plan, action="forward"), seconds=seconds, after=())
    hardware = plans.changed(plans.hardware(kind), disk_drag=drag, transfer_seconds=0.01)
    assert [op.seconds for op in slowed_by_disk((read, forward), hardware)] == pytest.approx([2, seconds + lost])
