"""Ops before they have addresses or waits."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lazytrain.ir.base import Lane, Tier
from lazytrain.ir.ops import Compute, Evict, Recompute, Transfer


@dataclass(eq=False)
class Slot:
    """Contiguous bytes in a tier, for one buffer or for all the chunks of a group."""

    tier: Tier
    nbytes: int
    is_home: bool = False
    shares_room: bool = False  # a home in the slot room: see lazytrain.ir.slots


class Copy(NamedTuple):
    buffer: str
    slot: Slot
    start: int
    nbytes: int
    moved_share: float = 1.0  # of its bytes, by an average transfer


@dataclass(eq=False)
class Draft:
    kind: type[Compute | Transfer | Evict | Recompute]
    id: str
    timestep: int
    lane: Lane
    layer: int | None
    reads: tuple[Copy, ...] = ()
    writes: tuple[Copy, ...] = ()
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)  # the op's other fields
    follows: tuple["Draft", ...] = ()  # what it needs that passes through no buffer
    inner: tuple["Draft", ...] = ()  # of a pass: its collectives, which come next in the sequence


@dataclass(frozen=True)
class Sequence:
    """A body in an order that is right if run one op at a time, each buffer arriving just as it is needed."""

    drafts: list[Draft]
    at_start: list[Copy]
