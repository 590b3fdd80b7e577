"""The third pass: what each op depends on, and the order in which the lanes overlap best."""

import heapq
from collections.abc import Mapping

from lazytrain.compiler.lowering.drafts import Draft, Slot
from lazytrain.ir.base import LANES, TIERS, Device, Lane
from lazytrain.ir.ops import Evict
from lazytrain.ir.simulate import resource


def dependencies(drafts: list[Draft], offsets: Mapping[Slot, int]) -> list[set[int]]:
    """For each op, the earlier ones that write what it touches or read what it writes, by position."""
    positions = {draft: position for position, draft in enumerate(drafts)}
    copies = {copy for draft in drafts for copy in (*draft.reads, *draft.writes)}
    edges = {
        (TIERS.index(copy.slot.tier), offsets[copy.slot] + copy.start + extent)
        for copy in copies
        for extent in (0, copy.nbytes)
    }
    cell = {edge: number for number, edge in enumerate(sorted(edges))}
    cells = {}
    for copy in copies:
        tier, start = TIERS.index(copy.slot.tier), offsets[copy.slot] + copy.start
        cells[copy] = slice(cell[tier, start], cell[tier, start + copy.nbytes])
    writer = [-1] * len(cell)
    readers: list[tuple[int, ...]] = [()] * len(cell)
    needs = []
    for position, draft in enumerate(drafts):
        needed = {positions[earlier] for earlier in draft.follows}
        for span in (cells[copy] for copy in draft.reads):
            needed.update(writer[span])
            # Ops in a fixed order need only the latest among them remembered.
            readers[span] = [(*(r for r in seen if r not in needed), position) for seen in readers[span]]
        for span in (cells[copy] for copy in draft.writes):
            needed.update(writer[span], *readers[span])
            writer[span] = [position] * (span.stop - span.start)
            readers[span] = [()] * (span.stop - span.start)
        needs.append(needed - {-1, position})
    return needs


def overlap(drafts: list[Draft], needs: list[set[int]], device: Device) -> list[tuple[int, Lane]]:
    """Positions and lanes in the order of their start, when each idle lane takes the earliest op that is ready.

    An eviction goes on the lane of the last op that used its bytes, so that it never holds anything up. A collective
    goes before all else, since a pass is waiting for it.
    """
    return _Overlap(drafts, needs, device).run()


class _Overlap:
    def __init__(self, drafts: list[Draft], needs: list[set[int]], device: Device) -> None:
        self._drafts, self._device = drafts, device
        self._dependents: list[list[int]] = [[] for _ in drafts]
        for position, needed in enumerate(needs):
            for earlier in sorted(needed):
                self._dependents[earlier].append(position)
        self._waiting = [len(needed) for needed in needs]
        self._hosts = {at + n + 1: at for at, draft in enumerate(drafts) for n in range(len(draft.inner))}
        self._ready: dict[Lane, list[tuple[bool, int]]] = {lane: [] for lane in LANES}
        self._events: list[tuple[float, int, bool]] = []  # when an op ends, or if false, when a pass asks for it
        self._busy: set[Lane] = set()
        self._order: list[tuple[int, Lane]] = []
        self._now = 0.0

    def run(self) -> list[tuple[int, Lane]]:
        for position, count in enumerate(self._waiting):
            if count == 0 and position not in self._hosts:
                self._offer(position)
        while True:
            for lane in (lane for lane in LANES if self._ready[lane] and lane not in self._busy):
                self._busy.add(lane)
                self._start(heapq.heappop(self._ready[lane])[1])
            if not self._events:
                return self._order
            self._now, position, ends = heapq.heappop(self._events)
            (self._end if ends else self._offer)(position)

    def _offer(self, position: int) -> None:
        ready = self._ready[resource(self._drafts[position].lane, self._device)]
        heapq.heappush(ready, (position not in self._hosts, position))

    def _start(self, position: int) -> None:
        self._order.append((position, self._drafts[position].lane))
        self._go_on(position, 0)

    def _go_on(self, position: int, num_done: int) -> None:
        """From after this many of an op's collectives, up to its next one or to its end."""
        draft = self._drafts[position]
        marks = [0.0, *(inner.details["exchange"].progress for inner in draft.inner), 1.0]
        time, ends = self._now + (marks[num_done + 1] - marks[num_done]) * draft.seconds, num_done == len(draft.inner)
        heapq.heappush(self._events, (time, position if ends else position + num_done + 1, ends))

    def _end(self, position: int) -> None:
        lane = self._drafts[position].lane
        self._busy.remove(resource(lane, self._device))
        if position in self._hosts:
            self._go_on(self._hosts[position], position - self._hosts[position])
        self._release(position, lane)

    def _release(self, position: int, lane: Lane) -> None:
        for dependent in self._dependents[position]:
            self._waiting[dependent] -= 1
            if self._waiting[dependent] == 0 and self._drafts[dependent].kind is Evict:
                self._order.append((dependent, lane))
                self._release(dependent, lane)
            elif self._waiting[dependent] == 0:
                self._offer(dependent)
