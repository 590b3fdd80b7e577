"""The interpreter: each lane runs its ops in order, each after the ops that it waits for.

Lanes that occupy the same resource share a thread. On a CPU, a copy beside a matmul would stall all its cores.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, NamedTuple

from lazytrain.ir.base import LANES, Device, Lane, resource
from lazytrain.ir.ops import Compute, Evict, Exchange, Op, Recompute, Transfer
from lazytrain.ir.plan import Body
from lazytrain.runtime.distributed.collective_order import CollectiveOrder
from lazytrain.runtime.distributed.network import Network
from lazytrain.runtime.executor.backends import Backend
from lazytrain.runtime.executor.optimizer import Optimizer
from lazytrain.runtime.executor.tiers import Tiers
from lazytrain.system.internals import compute_alone


class Executed(NamedTuple):
    """An op that ran, with its times in seconds from the body's start. On a stream, they are those of issuing it."""

    op: Op
    start: float
    end: float


class BodyTrace(NamedTuple):
    """What one run of a body did."""

    executed: list[Executed]
    moved_bytes: dict[str, int]  # by transfer; a short batch moves less than its plan


class Interpreter:
    """Runs bodies: the compute lane on the caller's thread, and the other lanes on threads of their own."""

    def __init__(
        self,
        device: Device,
        backend: Backend,
        tiers: Tiers,
        optimizer: Optimizer,
        collective_order: CollectiveOrder,
        network: Network | None,
    ) -> None:
        self._collective_order, self._network = collective_order, network
        self._resources = {lane: resource(lane, device) for lane in LANES}
        self._backend, self._tiers, self._optimizer = backend, tiers, optimizer
        # The disk's lane converts weights as it reads. With intra-op threads of its own there would be more of those
        # than cores, and OpenMP would then put all of them to sleep between operators.
        setups = {"disk": compute_alone} if device == "cpu" else {}
        others = (lane for lane in LANES if lane != "compute")
        self._threads = {lane: ThreadPoolExecutor(1, f"lazytrain-{lane}", setups.get(lane)) for lane in others}
        self.executed: list[Executed] = []
        self.moved_bytes: dict[str, int] = {}
        self.finished = True  # false while a body runs, and for good if one broke off

    def run(self, body: Body, recompute: Callable[[Compute | Recompute], None]) -> Generator[Compute, None, None]:
        """Run a body. Forward and backward ops are yielded: the model's own code does them, and then asks for more."""
        lanes: dict[Lane, list[Op]] = defaultdict(list)
        for op in body.ops:
            lanes[self._resources[op.lane]].append(op)
        # A thread's own ops are in order anyway.
        threads = {op.id: lane for lane, ops in lanes.items() for op in ops}
        waits = {op.id: [w for w in op.after if threads[w] != threads[op.id]] for op in body.ops if op.after}
        # A wait has two parts: the future says that the op was issued, and the event in it that the op has ended.
        events: dict[str, Future[Any]] = {awaited: Future() for awaited in set().union(*waits.values())}
        self.executed, self.finished, idle = [], False, self._optimizer.idle_transfers(body)
        self.moved_bytes = {}
        self._collective_order.begin(body)
        self._backend.synchronize()
        began = time.perf_counter()

        def run_lane(lane: Lane) -> Iterator[Compute]:
            try:
                with self._backend.lane(lane):
                    for op in lanes[lane]:
                        for awaited in waits.get(op.id, ()):
                            self._backend.wait(lane, events[awaited].result())
                        start = time.perf_counter() - began
                        match op:
                            case Compute(action="forward" | "backward"):
                                with self._collective_order.during(op):
                                    yield op
                            case Recompute() | Compute(action="decode"):
                                with self._collective_order.during(op):
                                    recompute(op)
                            case Compute():
                                self._optimizer.execute(op)
                            case Transfer(exchange=Exchange(within=str())):
                                start = self._collective_order.give(op) - began
                            case Transfer(exchange=Exchange() as exchange) if self._network:
                                self._network.execute(op, exchange)
                            case Transfer(reads=(source,), writes=(destination,)) if op.id not in idle:
                                self.moved_bytes[op.id] = self._tiers.transfer(source, destination)
                            case Evict():
                                pass  # addresses are planned, so an eviction is only a point for others to wait for
                        self.executed.append(Executed(op, start, time.perf_counter() - began))
                        if op.id in events:
                            with suppress(InvalidStateError):
                                events[op.id].set_result(self._backend.record(lane))
            except BaseException as error:
                if self._network:
                    self._network.abort(error)
                self._collective_order.abort()
                # Wake the lanes that wait, or they would hang on an op that never runs.
                for event in events.values():
                    with suppress(InvalidStateError):
                        event.set_exception(error)
                raise

        others = [self._threads[lane].submit(deque, run_lane(lane), 0) for lane in list(lanes) if lane != "compute"]
        try:
            with self._tiers.pool.used():
                yield from run_lane("compute")
        finally:
            wait(others)
            self._backend.synchronize()
        for other in others:
            other.result()
        self.finished = True

    def close(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()
