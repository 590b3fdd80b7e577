"""One rank's share of a model, and the stand-ins for its peers in a trace."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from lazytrain.compiler.capture.call import Sent
from lazytrain.compiler.capture.meter import Meter
from lazytrain.compiler.capture.positions import SplitPositions
from lazytrain.compiler.ranks.links import ring_bytes
from lazytrain.ir.mesh import Axis, LayerAxis, Mesh
from lazytrain.ir.model import Wrap
from lazytrain.ir.ops import LayerAction
from lazytrain.parallel.collectives import SEQUENCE_DIM, Bookmark


@dataclass(frozen=True)
class Share:
    tp: int = 1
    ep: int = 1
    wraps: tuple[Wrap, ...] = ()
    partial: frozenset[int] = frozenset()  # the whole weights of whose gradient each rank of `tp` makes a part
    num_pieces: int = 1
    ep_has_rows: bool = False
    follows_outputs: bool = False  # whether a trace finds out what layers hand on to later ones

    def row_axes(self, mesh: Mesh) -> tuple[Axis, ...]:
        return mesh.used(["dp", "ep"] if self.ep_has_rows else ["dp"])


class CountingPeers:
    """It stands for the rank with the largest parts, to which every token is routed that can be."""

    def __init__(self, axis: LayerAxis, size: int, meter: Meter, positions: SplitPositions, bookmark: Bookmark) -> None:
        self._positions, self.bookmark = positions, bookmark
        self._axis, self.size, self.index, self._meter = axis, size, 0, meter
        self._whole_lengths: dict[tuple[int, int], int] = {}

    def summed(self, values: Tensor) -> Tensor:
        self._count("all_reduce", 2 * values.numel() * values.element_size())
        return values.clone(memory_format=torch.contiguous_format)

    def own_part(self, whole: Tensor, dim: int) -> Tensor:
        part = whole.tensor_split(self.size, dim)[0].clone(memory_format=torch.contiguous_format)
        self._whole_lengths[dim, part.shape[dim]] = whole.shape[dim]
        if dim == SEQUENCE_DIM:
            self._positions.mark(part)
        return part

    def gathered(self, part: Tensor, dim: int) -> Tensor:
        self._count("all_gather", self.size * part.numel() * part.element_size())
        length = self._whole_lengths.get((dim, part.shape[dim]), self.size * part.shape[dim])
        with self._positions.paused():
            return (
                torch.cat([part] * self.size, dim).narrow(dim, 0, length).clone(memory_format=torch.contiguous_format)
            )

    def own_draws(self, device: torch.device) -> AbstractContextManager[None]:
        return nullcontext()

    def counts(self, given: Tensor, num_rows: int, most_rows: int) -> tuple[list[int], list[int]]:
        self._count("all_to_all", 8 * self.size)
        return [num_rows], [most_rows] * self.size

    def swapped(self, rows: Tensor, given: list[int], taken: list[int]) -> Tensor:
        """Memory is planned for the worst routing, and time for an even one."""
        usual = min(sum(given), sum(taken))
        self._count("all_to_all", usual * rows.shape[1:].numel() * rows.element_size())
        if rows.is_floating_point():
            self._meter.work_share = usual / max(sum(taken), 1)
        return rows.new_zeros(sum(taken), *rows.shape[1:])

    def _count(self, action: LayerAction, nbytes: int) -> None:
        self._meter.collectives.append(Sent(action, self._axis, ring_bytes(nbytes, self.size), self._meter.work))
