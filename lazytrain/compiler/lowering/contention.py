"""Prices contention on a CPU, where disk transfers take cores and memory bandwidth from the compute they overlap."""

import numpy

from lazytrain.ir.base import resource
from lazytrain.ir.hardware import Hardware
from lazytrain.ir.ops import Op
from lazytrain.ir.simulate import simulate


def slowed_by_disk(ops: tuple[Op, ...], hardware: Hardware) -> tuple[Op, ...]:
    """The same ops, each with the time that it is predicted to lose.

    A transfer's fixed time is Python's, which holds the GIL, so all of it is lost.
    """
    if hardware.device != "cpu" and not hardware.disk_drag:
        return ops
    timeline = simulate(ops, hardware.device)
    times, lost = [0.0], [0.0]  # what compute would have lost by each time
    for op, start, end in zip(ops, timeline.starts, timeline.ends, strict=True):
        if op.lane == "disk" and op.seconds:
            times += [start, end]
            lost += [lost[-1], lost[-1] + hardware.transfer_seconds + hardware.disk_drag * op.seconds]
    losses = numpy.interp(timeline.ends, times, lost) - numpy.interp(timeline.starts, times, lost)
    return tuple(
        op.model_copy(update={"seconds": op.seconds + float(loss)})
        if loss > 0 and resource(op.lane, hardware.device) == "compute"
        else op
        for op, loss in zip(ops, losses, strict=True)
    )
