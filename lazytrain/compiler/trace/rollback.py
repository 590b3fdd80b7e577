"""Undoes what a trace does to the user's program, beyond the model: `compile` must leave no sign of having run it.

A loss may count its calls or collect metrics, and a model may keep a table in an `lru_cache`, where a fake tensor
would break the first real step.
"""

import functools
import gc
import inspect
import io
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any
from weakref import ReferenceType, WeakSet

import numpy
import torch
from torch import Tensor, nn

from lazytrain.hooks.randomness import GENERATORS, rewinder
from lazytrain.hooks.snapshot import is_same, names_in, refill, shallow_copy
from lazytrain.system.internals import forward_hooks

_DEPTH = 8
# A longer container is data. It is restored, but not searched.
_MOST_ITEMS = 1024
_MOST_ARRAY_BYTES = 1 << 20
_MISSING = object()
_ATOMS = frozenset({int, float, str, bool, type(None)})
_LOCKS = (type(threading.Lock()), type(threading.RLock()), threading.Condition, threading.Thread)
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_LRU_CACHE = type(functools.cache(len))


@contextmanager
def torch_settings_kept() -> Iterator[None]:
    """Put back torch's global settings, which a forward that is cut short may have changed and not reset."""
    settings: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
        (torch.get_default_dtype, torch.set_default_dtype),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (torch.get_num_threads, torch.set_num_threads),
        (lambda: torch.backends.mkldnn.enabled, partial(setattr, torch.backends.mkldnn, "enabled")),
        (lambda: torch.backends.cudnn.enabled, partial(setattr, torch.backends.cudnn, "enabled")),
    ]
    before = []
    for get, put in settings:
        with suppress(RuntimeError):  # the precision cannot be read once it was set for one back end alone
            before.append((get, put, get()))
    try:
        yield
    finally:
        for get, put, value in before:
            with suppress(RuntimeError):
                if get() != value:
                    put(value)


class ProgramState:
    """The Python state that a loss function and a model's own code can reach, to be put back after a trace.

    It follows objects and closures anywhere, but globals and classes only in the user's own files: a library may note
    there that it has registered an operator, which cannot be undone.
    """

    def __init__(self, model: nn.Module, loss_fn: object) -> None:
        modules = list(model.modules())
        self.has_iterator = False  # which cannot be rewound
        self._containers: list[tuple[Any, Any]] = []
        self._variables: list[tuple[Any, str, Any]] = []  # globals, cells, slots and attributes of classes
        self._rewinders: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {id(module): module for module in modules}
        code = [each for module in modules for each in (type(module), *forward_hooks(module))]
        waiting = deque((root, _DEPTH) for root in (loss_fn, *code))
        while waiting:
            value, depth = waiting.popleft()
            if id(value) not in self._seen and not issubclass(type(value), Tensor | str | int | float | ModuleType):
                self._seen[id(value)] = value
                self.has_iterator |= depth >= _DEPTH - 3 and _is_iterator(value)
                waiting.extend((inner, depth - 1) for inner in list(self._save(value)) if depth)

    def has_counted(self) -> bool:
        """Whether an integer has changed. Micro-batches would count several times in a step."""
        pairs = [(old, _read(owner, name)) for owner, name, old in self._variables]
        for holder, copy in self._containers:
            keyed = isinstance(copy, dict)
            pairs += (
                zip(copy.values(), map(holder.get, copy), strict=True) if keyed else zip(copy, holder, strict=False)
            )
        return any(type(old) is type(new) is int and old != new for old, new in pairs)

    def restore(self) -> None:
        for holder, copy in self._containers:
            if not is_same(holder, copy):
                refill(holder, copy)
        for owner, name, old in self._variables:
            if _read(owner, name) is not old:
                delattr(owner, name) if old is _MISSING else setattr(owner, name, old)
        for rewind in self._rewinders:
            rewind()

    def _save(self, value: Any) -> Iterator[Any]:
        """Remember the state of one object, and yield those that it refers to."""
        kind = type(value)
        if issubclass(kind, dict | list | set | deque):
            self._containers.append((value, shallow_copy(value)))
        if issubclass(kind, dict | list | set | deque | tuple):
            items = value.values() if isinstance(value, dict) else value
            yield from (item for item in (items if len(items) <= _MOST_ITEMS else ()) if type(item) not in _ATOMS)
        elif issubclass(kind, GENERATORS):
            self._rewinders.append(rewinder(value))
        elif kind is numpy.ndarray and value.nbytes <= _MOST_ARRAY_BYTES and value.flags.writeable:
            self._rewinders.append(partial(numpy.copyto, value, value.copy()))
        elif kind is CellType:
            yield from self._remember(value, ["cell_contents"])
        elif kind in (MethodType, staticmethod, classmethod):
            yield from (value.__func__, getattr(value, "__self__", None))
        elif kind is ReferenceType:
            yield value()
        elif kind is partial:
            yield from (value.func, value.args, value.keywords)
        elif kind is FunctionType:
            yield from self._of_function(value)
        elif issubclass(kind, type):
            for base in filter(_is_users, value.__mro__):
                yield from self._remember(base, [n for n in vars(base) if n == "__call__" or not n.startswith("__")])
        else:
            attributes = getattr(value, "__dict__", None) if kind.__dictoffset__ else None
            # An object with a lock is shared with other threads, whose changes must stay.
            if not any(isinstance(item, _LOCKS) for item in (attributes or {}).values()):
                slots = [n for n in getattr(kind, "__slots__", ()) if type(vars(kind).get(n)) is MemberDescriptorType]
                yield from (kind, attributes, *self._remember(value, slots))

    def _of_function(self, function: FunctionType) -> Iterator[Any]:
        yield from (vars(function), function.__defaults__, function.__kwdefaults__, *(function.__closure__ or ()))
        if _is_users(function):
            names = sorted(set(names_in(function.__code__)))
            found = self._remember(_Globals(function.__globals__), names)
            yield from found
            for module in (item for item in found if isinstance(item, ModuleType) and _is_users(item)):
                yield from self._remember(module, names)

    def _remember(self, owner: Any, names: Iterable[str]) -> list[Any]:
        variables = [(owner, name, _read(owner, name)) for name in names]
        self._variables += variables
        return [value for _, _, value in variables]


class _Globals:
    """A function's globals, as attributes."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def _read(owner: Any, name: str) -> Any:
    if isinstance(owner, type | ModuleType | _Globals):
        return vars(owner).get(name, _MISSING)
    with suppress(AttributeError, ValueError):  # an empty slot or cell
        return getattr(owner, name)
    return _MISSING


def _is_iterator(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not issubclass(type(value), io.IOBase)


def _is_users(code: Any) -> bool:
    """Whether a function, class or module is defined outside the installed libraries."""
    module = code.__name__ if isinstance(code, ModuleType) else str(code.__module__)
    if module.partition(".")[0] in ("builtins", "lazytrain", "torch"):
        return False
    try:
        return not inspect.getfile(code).startswith((*_INSTALLED, "<frozen"))
    except (TypeError, OSError):  # a class from a notebook has no file, and nor has one that is written in C
        return module == "__main__"


@cache
def _lru_caches() -> WeakSet[Any]:
    """The process's `lru_cache`s so far, also those that `gc.freeze` hides from a later search."""
    is_frozen = gc.get_freeze_count()
    gc.unfreeze()
    found = WeakSet(each for each in gc.get_referrers(_LRU_CACHE) if type(each) is _LRU_CACHE)
    if is_frozen:
        gc.collect()
        gc.freeze()
    return found


class Caches:
    """Finds the `lru_cache`s that a trace has put its tensors in. Make it before the trace."""

    def __init__(self) -> None:
        self._caches = _lru_caches()
        self._misses = {id(each): each.cache_info().misses for each in self._caches}

    def clear_of(self, is_traced: Callable[[Tensor], bool]) -> None:
        self._caches.update(each for each in gc.get_referrers(_LRU_CACHE) if type(each) is _LRU_CACHE)
        for each in self._caches:
            if each.cache_info().misses != self._misses.get(id(each), 0):
                held = gc.get_referents(each)
                for _ in range(3):
                    held += gc.get_referents(*(item for item in held if type(item) in (tuple, list, dict)))
                if any(issubclass(type(item), Tensor) and is_traced(item) for item in held):
                    each.cache_clear()
