"""What a trace measures: the work of each operator, and the work, bytes and time of each call of a layer."""

from dataclasses import dataclass, field, replace
from operator import add, sub
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from lazytrain.hooks.compression import Need
from lazytrain.ir.mesh import LayerAxis
from lazytrain.ir.ops import LayerAction, Mode
from lazytrain.models.quantised.packed import UNPACK, Packed, Unpacking
from lazytrain.system.internals import DispatchMode, Operator, tree_leaves

# These touch only the rows that they are given, however large the table.
_GATHERS = {"embedding", "index_select", "index", "gather"}
_SCATTERS = {"index_add_", "index_put_", "scatter_", "scatter_add_"}
# These compute too much for each element to run at the speed of memory.
_FUNCTIONS = ("softmax", "gelu", "silu", "tanh", "sigmoid", "exp", "erf", "_norm", "pool")
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}


class Work(NamedTuple):
    """The arithmetic, memory traffic and kernel launches of some operators, which the cost model turns into seconds."""

    flops: float = 0
    traffic_bytes: float = 0
    num_kernels: int = 0
    # The parts of `flops` that run at speeds of their own, and random numbers, which a CPU makes one by one.
    convolution_flops: float = 0
    attention_flops: float = 0
    num_random_numbers: int = 0
    unpacking_bytes: float = 0  # the part of `traffic_bytes` that unpacks quantised weights
    # The part of `traffic_bytes` that belongs to the operators with `flops`, and of that, their results.
    operand_bytes: float = 0
    product_bytes: float = 0
    half_flops: float = 0  # the part of `flops` in 16 bits. With dropout, a CPU's attention is in fp32 all the same.
    function_numel: float = 0  # the elements that go through activation functions, norms and pooling

    @property
    def pointwise_bytes(self) -> float:
        """The traffic of norms, activations, casts and the like, which a compiler can fuse."""
        return self.traffic_bytes - self.operand_bytes - self.unpacking_bytes

    def fused(self, share: float) -> "Work":
        """The same work with only a `share` of its pointwise traffic, and of its kernels."""
        traffic_bytes = self.traffic_bytes - (1 - share) * self.pointwise_bytes
        return self._replace(traffic_bytes=traffic_bytes, num_kernels=round(share * self.num_kernels))

    def scaled(self, share: float) -> "Work":
        return self if share == 1 else Work._make(share * part for part in self)._replace(num_kernels=self.num_kernels)

    def __add__(self, other: "Work") -> "Work":  # type: ignore[override]
        return Work._make(map(add, self, other))

    def __sub__(self, other: "Work") -> "Work":
        return Work._make(map(sub, self, other))


class WorkCounter(DispatchMode):
    """Adds up the work of the operators that run under it."""

    work = Work()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if Packed in types:
            return NotImplemented  # it unpacks, and the operators that it runs come back here
        result = func(*args, **(kwargs or {}))
        inputs, outputs = ([leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)] for tree in (args, result))
        self.work += work_of(func, args, kwargs or {}, result, inputs, outputs)
        return result


def work_of(
    operator: Operator, args: Any, kwargs: Any, result: Any, inputs: list[Tensor], outputs: list[Tensor]
) -> Work:
    """Estimate the work of one operator from the shapes of its operands and results."""
    name = operator.overloadpacket.__name__
    if operator.is_view or name in _FREE:
        return Work(num_kernels=1)
    if operator is UNPACK:
        cost = Unpacking.of(*args)
        return Work(0, cost.traffic_bytes, cost.num_kernels, unpacking_bytes=cost.traffic_bytes)
    flops = _flops(operator, name, args, kwargs, result)
    if name in _GATHERS:
        touched = outputs * 2
    elif name in _SCATTERS:
        touched = inputs[1:] * 3
    else:
        # A matmul reads its operands and packs them. With few rows, that takes as long as the arithmetic.
        touched = list({id(tensor): tensor for tensor in (*inputs, *outputs)}.values()) + (inputs if flops else [])
    is_random = not flops and outputs and torch.Tag.nondeterministic_seeded in operator.tags
    return Work(
        flops,
        traffic_bytes := sum(map(_distinct_bytes, touched)),
        num_kernels=1,
        convolution_flops=flops * ("convolution" in name),
        attention_flops=flops * ("attention" in name),
        num_random_numbers=outputs[0].numel() if is_random else 0,
        operand_bytes=traffic_bytes if flops else 0,
        product_bytes=sum(map(_distinct_bytes, outputs)) if flops else 0,
        half_flops=flops if flops and inputs[0].itemsize == 2 else 0,
        function_numel=inputs[0].numel() if inputs and not flops and any(part in name for part in _FUNCTIONS) else 0,
    )


def _flops(operator: Operator, name: str, args: Any, kwargs: Any, result: Any) -> float:
    if name == "_grouped_mm":
        left, right = args[:2]
        return 2 * left.numel() * right.shape[-1]
    if name == "addmm_":
        return 2 * args[1].numel() * args[2].shape[-1]
    if name.startswith("_scaled_dot_product"):
        backward = name.endswith("backward")
        query, key = args[backward : backward + 2]
        return (10 if backward else 4) * query.numel() * key.shape[-2]
    formula = flop_registry.get(operator.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def _distinct_bytes(tensor: Tensor) -> int:
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


class Sent(NamedTuple):
    """A collective that a layer makes, with the work that its pass has done before it."""

    action: LayerAction
    axis: LayerAxis
    nbytes: int  # that each rank sends
    work_before: Work


class Timing(NamedTuple):
    """The time of a pass on the GPU: until its last kernel ends, and until Python has launched that one."""

    seconds: float
    launch_seconds: float


@dataclass
class Pass:
    """One direction through a layer. Bytes are of live tensors in torch's allocator, for one micro-batch."""

    work: Work = field(default_factory=Work)
    collectives: list[Sent] = field(default_factory=list)
    peak_bytes: int = 0
    entry_bytes: int = 0
    edge_bytes: int = 0  # the more of what is live before it and after it
    timing: Timing | None = None


@dataclass
class Call:
    """All that a trace learns about one call of a layer. An empty `path` is the code before the first layer."""

    path: str
    call: int  # how many calls of the same module come before it
    module_type: str
    weights: tuple[int, ...]
    forward: Pass = field(default_factory=Pass)
    backward: Pass = field(default_factory=Pass)
    replay: dict[Mode, Work] = field(default_factory=dict)  # the work of recomputing it
    num_replayed: int = 0  # how many of the forward's collectives a recompute repeats
    saved_bytes: dict[Mode, int] = field(default_factory=dict)
    saved_numel: dict[tuple[Need, torch.dtype], int] = field(default_factory=dict)  # what `keep` saves, padded
    num_saved: int = 0  # tensors, weights included
    recomputed_bytes: int | None = None  # as `SavedBytes` counts them
    training: bool | None = None
    switches: bool = False  # whether the code after it changes the model for a while
    has_raw_kernels: bool = False  # that take addresses, as Triton's do, so that no dispatch mode sees them
    needs_backward: bool = False
    backward_reads_weights: bool = True
    chained: bool = False  # whether the only input that it stashes is an output of the layer before
    # A lazy head saves only its input already, so no pin applies to it.
    has_lazy_head: bool = False
    why_not_replayable: str | None = None
    why_bound: str | None = None  # why no pipeline can be cut anywhere after it

    @property
    def replayable(self) -> bool:
        return bool(self.path) and not self.has_lazy_head and self.why_not_replayable is None

    def fused(self) -> "Call":
        """The call as `torch.compile` runs it: between two matmuls, one kernel reads a result and writes an operand."""
        work = self.forward.work
        share = min(2 * work.product_bytes / work.pointwise_bytes, 1.0) if work.pointwise_bytes > 0 else 1.0
        forward, backward = (replace(one, work=one.work.fused(share)) for one in (self.forward, self.backward))
        replay = {mode: each.fused(share) for mode, each in self.replay.items()}
        return replace(self, forward=forward, backward=backward, replay=replay)
