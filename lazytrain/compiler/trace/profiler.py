"""Watches every operator of a traced step: its work, the memory that it takes, and the weights that it touches."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lazytrain.compiler.trace import cuda_kernels
from lazytrain.compiler.trace.measurements import Sent, Work, work_of
from lazytrain.compiler.trace.values import CPU, Values
from lazytrain.errors import ModelError
from lazytrain.hooks.stash import is_plain, view
from lazytrain.models.quantised.packed import UNPACK, Packed, Unpacking
from lazytrain.models.tensor_file import PIECE_NUMEL
from lazytrain.models.weights import Weight
from lazytrain.system.internals import (
    DispatchMode,
    FakeTensor,
    Operator,
    is_watching,
    no_dispatch_modes,
    storage_key,
    storage_users,
    tree_leaves,
    written_tensors,
)

Observer = Callable[[Operator, Any, Any, Any], None]
# The operators whose kernels take a workspace worth measuring, beside those of other libraries.
_WITH_WORKSPACE = ("attention", "convolution", "rnn", "batch_norm", "sort")


@dataclass(eq=False)
class StandIn:
    """What a trace computes with in place of a weight. With real tensors, it holds values only while it is in use."""

    index: int
    leaf: nn.Parameter
    in_scope: bool
    num_own_users: int
    stored: Tensor  # the leaf, or its packed bytes


class OpProfiler(DispatchMode):
    """Counts the work and the live bytes of a trace, and notes the weights that are used outside their layers."""

    def __init__(self, weights: Sequence[Weight], dtypes: Sequence[torch.dtype], values: Values) -> None:
        super().__init__()
        self.device = values.device
        self.allocations: list[tuple[int, int | None]] = []  # each storage with its size, and later with None
        self.num_addresses = 0  # that code has asked for
        self._weights, self._dtypes, self._values, self._fake = weights, dtypes, values, values.fake
        self._originals = {id(weight.original): weight for weight in weights}
        self._original_storages = {_key(w.original): w for w in weights if w.in_memory and w.original.numel()}
        self._overwritten: dict[int, tuple[Tensor, Tensor]] = {}
        self._blanks: set[int] = set()  # the storages that the trace has made for itself
        self._stand_ins: dict[int, StandIn] = {}
        self.weight_storages: dict[int, int] = {}  # the weight behind each stand-in's
        self._counted: set[int] = set()
        self._paused = False
        self.observers: list[Observer] = []
        self.work = Work()
        self.collectives: list[Sent] = []
        self.work_share = 1.0  # the share of each operator's work that an average step does
        self.live_bytes = self.peak_bytes = 0
        self.used_elsewhere: set[int] = set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run the trace's own operators without counting them."""
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before

    def stand_in(self, index: int, *, in_scope: bool) -> StandIn:
        """Make a stand-in for a weight. It is `in_scope` if it is for one of the weight's own layers."""
        weight, dtype = self._weights[index], self._dtypes[index]
        with self.paused():
            if weight.packed:
                leaf = weight.unpacking(torch.empty(weight.stored_numel, dtype=torch.uint8, device=self.device), dtype)
            else:
                leaf = nn.Parameter(
                    torch.empty(weight.shape, dtype=dtype, device=self.device), weight.original.requires_grad
                )
        stored = leaf.records if isinstance(leaf, Packed) else leaf
        storage = stored.untyped_storage()
        if not self._fake:
            storage.resize_(0)
        stand_in = self._stand_ins[storage_key(storage)] = StandIn(
            index, leaf, in_scope, storage_users(storage), stored
        )
        self.weight_storages[storage_key(storage)] = index
        if in_scope and not self._fake and self.device != CPU:
            self.fill(stand_in)  # an extension may read it without an operator
        return stand_in

    def retire(self, stand_in: StandIn) -> None:
        """End a layer's use of a weight. A view that outlives the layer means that the weight must stay."""
        stand_in.in_scope = False
        storage = stand_in.stored.untyped_storage()
        if storage_users(storage) > stand_in.num_own_users:
            self.used_elsewhere.add(stand_in.index)
        elif not self._fake:
            storage.resize_(0)

    def weight_behind(self, tensor: Tensor) -> StandIn | None:
        return self._stand_ins.get(storage_key(tensor.untyped_storage())) if is_plain(tensor) else None

    def counts(self, tensor: Tensor) -> bool:
        """Whether the tensor is counted in `live_bytes`, because a traced operator made its storage."""
        return storage_key(tensor.untyped_storage()) in self._counted

    def has_made(self, tensor: Tensor) -> bool:
        return isinstance(tensor, FakeTensor) or _key(tensor) in self._counted or _key(tensor) in self._blanks

    def undo_writes(self) -> None:
        """Give the tensors from outside the trace, such as a loss's running totals, their values back."""
        while self._overwritten:
            tensor, values = self._overwritten.popitem()[1]
            tensor.detach().copy_(values)

    def _save_outside(self, written: list[Tensor]) -> None:
        for tensor in written:
            if is_plain(tensor) and not self.has_made(tensor) and id(tensor) not in self._overwritten:
                with no_dispatch_modes():
                    self._overwritten[id(tensor)] = tensor, tensor.detach().clone()

    @contextmanager
    def watching_addresses(self) -> Iterator[None]:
        """Notice kernels that are no operators, such as Triton's, when they ask for the addresses of their tensors."""
        address_of = Tensor.data_ptr

        def data_ptr(tensor: Tensor) -> int:
            if not self._paused and tensor.is_cuda and is_watching(self):
                self.num_addresses += 1
                with self.paused():
                    self._touch("a kernel", [tensor], [])
            return address_of(tensor)

        Tensor.data_ptr = data_ptr  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del Tensor.data_ptr  # it is inherited

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if Packed in types:
            return NotImplemented  # it unpacks, and the operators that it runs come back here
        inputs = _tensors((*args, *kwargs.values()))
        if self._paused and inputs:
            return self._values.run(func, args, kwargs, inputs)
        if self._paused:
            self._blanks.update(map(_key, _tensors((result := func(*args, **kwargs),))))
            return result
        name, written = func.overloadpacket.__name__, written_tensors(func, args, kwargs)
        self._touch(name, inputs, written)
        # Batch norm writes its running statistics without declaring it.
        self._save_outside(_tensors(args[3:5]) if "batch_norm" in name and "backward" not in name else written)
        result, workspace_bytes = self._run(func, args, kwargs, inputs)
        outputs = _tensors((result,))
        self.work += work_of(func, args, kwargs, result, inputs, outputs).scaled(self.work_share)
        self._count(outputs, inputs, workspace_bytes)
        for observer in self.observers:
            with self.paused():
                observer(func, args, kwargs, result)
        return result

    def _run(self, func: Operator, args: Any, kwargs: Any, inputs: list[Tensor]) -> tuple[Any, int]:
        """Run an operator, and return its result with the bytes of workspace that its kernel took."""
        name = func.overloadpacket.__name__
        if func is UNPACK:
            return self._values.run(func, args, kwargs, inputs), Unpacking.of(*args).workspace_bytes
        if (
            self._fake
            or self.device == CPU
            or (func.namespace == "aten" and not any(n in name for n in _WITH_WORKSPACE))
        ):
            return self._values.run(func, args, kwargs, inputs), cuda_kernels.workspace_bytes(func, args)
        torch.cuda.reset_peak_memory_stats(self.device)
        result = self._values.run(func, args, kwargs, inputs)
        return result, torch.cuda.max_memory_allocated(self.device) - torch.cuda.memory_allocated(self.device)

    def _touch(self, name: str, inputs: list[Tensor], written: list[Tensor]) -> None:
        """Check and note an operator's use of weights, and load their values if the trace is on real tensors."""
        if name.endswith("_like") or name.startswith("new_"):
            return
        for tensor in inputs:
            if weight := self._originals.get(id(tensor)) or self._original_storages.get(_key(tensor)):
                raise ModelError(
                    f"{weight.name} is used through a reference kept outside the model, which would go stale. "
                    "Reach it through the model each time, as in `model.layer.weight`."
                )
            if stand_in := self.weight_behind(tensor):
                if any(tensor is other for other in written):
                    raise ModelError(
                        f"The model changes its weight {self._weights[stand_in.index].name} in place ({name}) while "
                        "it runs, which a plan cannot follow. Leave changes of weights to the optimizer."
                    )
                if not stand_in.in_scope:
                    self.used_elsewhere.add(stand_in.index)
                if not self._fake:
                    self._fill(stand_in)

    def fill(self, stand_in: StandIn) -> None:
        """Give a stand-in its values now, for code that the profiler does not see."""
        with self.paused():
            self._fill(stand_in)

    def _fill(self, stand_in: StandIn) -> None:
        leaf, storage = stand_in.stored, stand_in.stored.untyped_storage()
        if storage.nbytes() or not leaf.numel():
            return
        storage.resize_(leaf.numel() * leaf.element_size())
        values = view(storage, leaf.dtype, 0, (leaf.numel(),))
        if source := self._weights[stand_in.index].stored_source:
            for start in range(0, len(values), PIECE_NUMEL):
                target = values[start : start + PIECE_NUMEL]
                # A file is read through numpy, after which a storage can no longer be resized.
                source(start, piece := torch.empty_like(target, device=CPU))
                target.copy_(piece)
        elif leaf.is_floating_point():
            values.normal_(std=0.02)
        else:
            values.zero_()

    def _count(self, outputs: list[Tensor], inputs: list[Tensor], workspace_bytes: int) -> None:
        """Add each new storage to the live bytes until it is freed, and update the peak."""
        old = {storage_key(tensor.untyped_storage()) for tensor in inputs if is_plain(tensor)}
        for storage in (tensor.untyped_storage() for tensor in outputs if is_plain(tensor) and not tensor.is_meta):
            key = storage_key(storage)
            if key not in old and key not in self._counted:
                self._counted.add(key)
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self._freed, key, storage.nbytes()).atexit = False
                self.allocations.append((key, storage.nbytes()))
        self.peak_bytes = max(self.peak_bytes, self.live_bytes + workspace_bytes)
        self.allocations += [(0, workspace_bytes), (0, None)] if workspace_bytes else []

    def _freed(self, key: int, nbytes: int) -> None:
        self._counted.discard(key)
        self.live_bytes -= nbytes
        self.allocations.append((key, None))

    def close(self) -> None:
        self._stand_ins.clear()


def _key(tensor: Tensor) -> int:
    return storage_key(tensor.untyped_storage()) if is_plain(tensor) else 0


def _tensors(values: tuple[Any, ...]) -> list[Tensor]:
    nested = [value for value in values if isinstance(value, list | tuple)]
    return [value for value in (*values, *(tree_leaves(nested) if nested else ())) if isinstance(value, Tensor)]
