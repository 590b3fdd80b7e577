"""The planning problem: what every policy decides on, and what every lowering pass reads."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from lazytrain.compiler.cost import python_time
from lazytrain.compiler.cost.model import Prices
from lazytrain.compiler.distributed import pipeline
from lazytrain.compiler.distributed.collectives import Collectives, total_seconds
from lazytrain.compiler.distributed.traffic import ring_bytes, sums
from lazytrain.compiler.trace.graph import LayerGraph
from lazytrain.ir.base import TIERS, Tier
from lazytrain.ir.model import Group, Layer, Parameter, stages_by_group
from lazytrain.ir.ops import REPLAYED_MODES, Exchange, Mode, Role
from lazytrain.ir.options import Options
from lazytrain.ir.plan import Memory, UpdateTiming
from lazytrain.ir.slots import placed_bytes

STATE_ROLES: tuple[Role, ...] = ("weights", "gradients", "state")
_LONG_PIPELINE_WINDOWS = 1000


@dataclass(frozen=True)
class ModeCost:
    """What one way of saving a layer's activations costs, for one micro-batch."""

    saved_bytes: int
    forward_seconds: float
    replay_seconds: float  # to recompute before backward, or to decode
    moved_share: float = 1.0  # the share of the saved bytes that an average transfer moves


@dataclass(frozen=True)
class LayerCost:
    """A layer, with what it costs."""

    layer: Layer
    modes: dict[Mode, ModeCost]  # those that the options allow; empty if it needs no backward
    forward_workspace_bytes: int
    backward_workspace_bytes: int
    crossing_bytes: int  # what one micro-batch brings from the previous pipeline stage, if a segment starts here
    collectives: Collectives


@dataclass(frozen=True)
class Window:
    """A timestep, in which micro-batches pass through one layer in one direction: all, or in a pipeline one."""

    layer: int
    backward: bool
    micro_batches: range


@dataclass(frozen=True)
class Problem:
    """What one pipeline `stage` has to plan. Layers and groups are the whole model's, and windows the stage's own."""

    options: Options
    prices: Prices
    parameters: tuple[Parameter, ...]
    groups: tuple[Group, ...]
    layers: tuple[LayerCost, ...]
    graph: LayerGraph
    outside_by_stage: tuple[dict[Tier, Memory], ...]
    update_sites: tuple[Tier, ...] = ()  # by group; empty if they are free to choose
    stage: int = 0
    num_in_step: int = 1  # micro-batches, in all passes together

    @property
    def loss_chunk_rows(self) -> int | None:
        return self.graph.loss_chunk_rows

    @property
    def stages(self) -> list["Problem"]:
        return [self if s == self.stage else replace(self, stage=s) for s in range(len(self.outside_by_stage))]

    @property
    def outside_arenas(self) -> dict[Tier, Memory]:
        return self.outside_by_stage[self.stage]

    @property
    def most_outside(self) -> dict[Tier, Memory]:
        """The most that any stage needs beside its arenas, in each tier."""
        return {t: max((each[t] for each in self.outside_by_stage), key=lambda m: m.peak_bytes) for t in TIERS}

    @property
    def num_micro_batches(self) -> int:
        """How many there are in one pass, which is what windows and decisions describe."""
        return self.prices.num_micro_batches

    @property
    def num_passes(self) -> int:
        return self.prices.num_passes

    @property
    def is_long_pipeline(self) -> bool:
        """Whether the pipeline has so many windows that one plan takes half a minute, and no variants are tried."""
        return self.prices.mesh.pp > 1 and 2 * len(self.layers) * self.num_micro_batches > _LONG_PIPELINE_WINDOWS

    @property
    def update_timing(self) -> UpdateTiming:
        """The earliest exact time for the optimizer's update. A global norm needs every gradient before any update."""
        return "next_forward" if self.options.waits_for_norm or self.num_passes > 1 else "backward"

    @cached_property
    def holders(self) -> list[tuple[int, ...]]:
        """For each group, the stages that have it."""
        return stages_by_group((costed.layer for costed in self.layers), len(self.groups), self.prices.mesh.pp)

    @cached_property
    def own_groups(self) -> dict[int, Group]:
        return {index: group for index, group in enumerate(self.groups) if self.stage in self.holders[index]}

    @cached_property
    def compute_seconds(self) -> float:
        """The time of one pass's forward and backward alone, with the collectives that they stop for."""
        passes = ((window, self.layers[window.layer].layer) for window in self.windows)
        own = sum(len(w.micro_batches) * (a.backward_seconds if w.backward else a.forward_seconds) for w, a in passes)
        return own + sum(map(self.collective_seconds, self.windows))

    def collective_seconds(self, window: Window) -> float:
        """The time of a window's own collectives, without those of a recompute."""
        collectives = self.layers[window.layer].collectives
        return len(window.micro_batches) * total_seconds(
            collectives.backward if window.backward else collectives.forward
        )

    @cached_property
    def state_bytes(self) -> int:
        """The size of all the stage's weights, gradients and optimizer state."""
        return placed_bytes([(group, role, "device") for group in self.own_groups.values() for role in STATE_ROLES])

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        """The stage's windows in order. Outside a pipeline, all micro-batches share one load of a layer's weights."""
        num_stages, count = self.prices.mesh.pp, self.num_micro_batches
        order = pipeline.action_order(
            self.options.pipeline_schedule, num_stages, self.stage, count if num_stages > 1 else 1
        )
        windows: list[Window] = []
        for segment, backward, part in order:
            layers = [index for index, costed in enumerate(self.layers) if costed.layer.segment == segment]
            layers = [i for i in reversed(layers) if self.layers[i].layer.needs_backward] if backward else layers
            windows += (Window(i, backward, range(part, part + 1) if num_stages > 1 else range(count)) for i in layers)
        return tuple(windows)

    @cached_property
    def passes(self) -> dict[int, list[tuple[int, int | None]]]:
        """For each of the stage's layers, its forward windows, each with its backward one if it has one."""
        back = {(w.layer, w.micro_batches): time for time, w in enumerate(self.windows) if w.backward}
        found: dict[int, list[tuple[int, int | None]]] = {}
        for time, window in enumerate(self.windows):
            if not window.backward:
                found.setdefault(window.layer, []).append((time, back.get((window.layer, window.micro_batches))))
        return found

    @cached_property
    def gradient_windows(self) -> tuple[tuple[int, ...], ...]:
        """For each group, the windows that add to its gradient. One that stages share is summed in the last of all."""
        uses: list[list[int]] = [[] for _ in self.groups]
        for time, window in enumerate(self.windows):
            for group in self.layers[window.layer].layer.groups:
                if window.backward and self.groups[group].trainable:
                    uses[group].append(time)
        for index, times in enumerate(uses):
            if times and "pp" in self.groups[index].summed_over and times[-1] != len(self.windows) - 1:
                times.append(len(self.windows) - 1)
        return tuple(map(tuple, uses))

    @cached_property
    def finishing_windows(self) -> tuple[tuple[int, ...], ...]:
        """For each group, the window that completes its gradient; under PipeDream, one for each micro-batch."""
        if not self.options.stashes_weights:
            return tuple(times[-1:] for times in self.gradient_windows)
        return tuple(tuple({self.windows[t].micro_batches: t for t in ts}.values()) for ts in self.gradient_windows)

    @cached_property
    def weight_windows(self) -> tuple[tuple[int, ...], ...]:
        """For each group, the windows that may need its weights on the device."""
        uses: list[list[int]] = [[] for _ in self.groups]
        for time, window in enumerate(self.windows):
            costed = self.layers[window.layer]
            only_saved = window.backward and set(costed.modes).isdisjoint(REPLAYED_MODES)
            for group in costed.layer.backward_groups if only_saved else costed.layer.groups:
                uses[group].append(time)
        return tuple(map(tuple, uses))

    def must_update_on_device(self, group: Group) -> bool:
        """Whether the host may not update this group.

        ZeRO's all-gathers run on the device. So do PipeDream's updates, and those of weights that several stages
        hold, which must round alike.
        """
        return group.zero in (1, 2) or "pp" in group.summed_over or self.options.stashes_weights

    def update_seconds(self, group: Group, tier: Tier, chunk: int | None = None) -> float:
        numel = (group.numel if chunk is None else group.chunk_numel(chunk)) // group.num_shards
        cost = group.update_cost.get(self.options.device if tier == "device" else "cpu", 1.0)
        hardware, share = self.prices.hardware, numel * group.num_shards / group.numel
        python = share * python_time.update(group, on_gpu := tier == "device" and self.options.device == "cuda")
        times = numel * cost / hardware.update_rate(tier), self.prices.python_seconds(python)
        return max(times) if on_gpu else sum(times)

    def sums(self, index: int) -> list[Exchange]:
        """The collectives that sum a group's gradient over the ranks."""
        return sums(self.options, self.parameters, self.groups[index], index, len(self.holders[index]))

    def gather(self, index: int, chunk: int) -> Exchange:
        """The all-gather that completes one chunk of a group's weights from its shards."""
        group = self.groups[index]
        sent = ring_bytes(group.nbytes(group.whole("weights"), chunk), group.num_shards)
        return Exchange(action="all_gather", axes=("dp",), sent_bytes=sent, group=index, chunk=chunk)

    def exchange_seconds(self, exchange: Exchange) -> float:
        return self.prices.exchange_seconds(exchange.axes, exchange.sent_bytes)

    def norm_seconds(self, group: Group) -> float:
        nbytes, hardware = group.moved_bytes("gradients"), self.prices.hardware
        if hardware.device == "cpu":
            # It copies 16 bits to fp32, which it writes and reads again. It sums fp32 on one core.
            nbytes *= 5 if "16" in (group.gradient_dtype or "") else hardware.num_threads
        return self.prices.traffic_seconds(nbytes) + self.prices.python_seconds(python_time.norm(group))

    @property
    def staged(self) -> bool:
        """Whether the disk is reached through the host, as a GPU must."""
        return self.options.device == "cuda"

    def route(self, source: Tier, destination: Tier) -> list[tuple[Tier, Tier]]:
        """The links that a transfer crosses, in order."""
        if source == destination:
            return []
        via_host = self.staged and "host" not in (source, destination)
        stops: list[Tier] = [source, "host", destination] if via_host else [source, destination]
        return list(pairwise(stops))
