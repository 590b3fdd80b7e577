"""Moving saved tensors out of torch's allocator into a planned buffer, so that they travel as plain bytes."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.multiprocessing.reductions import StorageWeakRef

from lazytrain.internals import FakeTensor, storage_key, version
from lazytrain.models.weights import byte_span
from lazytrain.sizes import round_up

# torch's own alignment. Keeping a tensor's place within it keeps the kernels, and so the bits, the same.
_ALIGNMENT = 64


class Held:
    """A saved tensor: either the tensor itself, or where to find it in a group's weights or in the stash."""

    __slots__ = (
        "__weakref__",
        "differentiable",
        "dtype",
        "group",
        "modified",
        "offset",
        "shape",
        "stride",
        "tensor",
        "version",
    )

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.shape = tensor.dtype, () if tensor.is_nested else tensor.shape
        self.stride = tensor.stride() if is_plain(tensor) else ()
        self.group: int | None = None
        self.offset: int | None = None
        self.modified, self.differentiable = False, tensor.requires_grad
        self.hold(tensor)

    def hold(self, tensor: Tensor) -> None:
        # Detached, or an output would keep its own graph alive.
        self.tensor: Tensor | None = tensor.detach()
        self.version = version(tensor)

    @property
    def changed_in_place(self) -> bool:
        return self.modified or (self.tensor is not None and version(self.tensor) != self.version)

    def view(self, storage: UntypedStorage) -> Tensor:
        assert self.offset is not None
        return view(storage, self.dtype, self.offset // self.dtype.itemsize, self.shape, self.stride)


def view(storage: UntypedStorage, dtype: torch.dtype, start: int, shape: Any, stride: Any = ()) -> Tensor:
    """A tensor on a storage. Unlike a slice, it has a version counter of its own."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, start, shape, stride)


def is_plain(tensor: Tensor) -> bool:
    """Whether its shape, strides and bytes say all that there is to say about it."""
    return (
        type(tensor) in (Tensor, nn.Parameter, FakeTensor)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


class Shared:
    """Storages that outlive a layer whatever it does, so that copying them would free nothing.

    These are buffers, the batch, and whatever an earlier layer was also called with: masks, position tables, an
    encoder's output.
    """

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._storages: set[StorageWeakRef] = set()
        self.add(tensors)

    def add(self, tensors: Iterable[Any]) -> None:
        plain = (tensor for tensor in tensors if isinstance(tensor, Tensor) and is_plain(tensor))
        self._storages.update(StorageWeakRef(tensor.untyped_storage()) for tensor in plain)

    def __contains__(self, tensor: Tensor) -> bool:
        return StorageWeakRef(tensor.untyped_storage()) in self._storages


class Stash:
    """Lays out what one forward op saves. A trace, which has no room, only counts the bytes."""

    def __init__(self, shared: Shared, device: torch.device) -> None:
        self._shared, self._device = shared, device
        self.used_bytes = 0

    def movable(self, held: Held) -> bool:
        tensor = held.tensor
        return (
            tensor is not None
            and is_plain(tensor)
            and tensor.numel() > 0
            and tensor.device.type == self._device.type
            and tensor not in self._shared
        )

    def stretches(self, helds: Iterable[Held]) -> list[tuple[int, int, list[Held]]]:
        """For each storage, the bytes that cover all its movable tensors, and those tensors."""
        by_storage: dict[int, list[Held]] = {}
        for held in helds:
            if held.tensor is not None and self.movable(held):
                by_storage.setdefault(storage_key(held.tensor.untyped_storage()), []).append(held)
        stretches = []
        for sharers in by_storage.values():
            spans = [byte_span(held.tensor) for held in sharers if held.tensor is not None]
            first = min(start for start, _ in spans) // _ALIGNMENT * _ALIGNMENT
            stretches.append((first, max(stop for _, stop in spans), sharers))
        return stretches

    def bytes_for(self, helds: Iterable[Held]) -> int:
        return sum(round_up(last - first, _ALIGNMENT) for first, last, _ in self.stretches(helds))

    def put(self, helds: Iterable[Held], room: UntypedStorage | None) -> None:
        """Copy the tensors into the room and let them go. What does not fit stays where it is, which is also right."""
        for first, last, sharers in self.stretches(helds):
            if room is None or self.used_bytes + last - first > room.nbytes():
                continue
            source = sharers[0].tensor
            assert source is not None
            stretch = view(source.untyped_storage(), torch.uint8, first, (last - first,))
            view(room, torch.uint8, self.used_bytes, stretch.shape).copy_(stretch)
            for held in sharers:
                assert held.tensor is not None
                held.offset = self.used_bytes + byte_span(held.tensor)[0] - first
                held.modified, held.tensor = held.changed_in_place, None
            self.used_bytes += round_up(last - first, _ALIGNMENT)


def map_tensors(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each `kind` in nested tuples. Mutable containers keep their identity, and are left alone."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_make")):
        items = (map_tensors(item, kind, change) for item in value)
        return tuple(items) if type(value) is tuple else type(value)._make(items)  # type: ignore[attr-defined]
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(value, Tensor, found.append)
    return found
