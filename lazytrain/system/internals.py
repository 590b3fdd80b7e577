"""Every private name of torch that LazyTrain relies on. `tests/system/test_internals.py` fails when one changes."""

import ctypes
import os
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
import torch._functorch.config
import torch.utils.checkpoint
from torch import Tensor, UntypedStorage, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.autograd import forward_ad
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "tree_leaves", "tree_map_only", "unset_fake_temporarily"]

Operator = torch._ops.OpOverload
no_torch_function: Any = torch._C._disabled_torch_function_impl
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = _disable_current_modes
no_autocast = torch._C._DisableAutocast
set_allocator_settings = torch._C._accelerator_setAllocatorSettings
grouped_mm, GROUPED_MM = torch._grouped_mm, torch.ops.aten._grouped_mm.default
foreach_mul_, foreach_norm, fused_adamw_ = torch._foreach_mul_, torch._foreach_norm, torch._fused_adamw_
# These are called for each saved tensor, so they are no Python functions.
storage_key: Callable[[UntypedStorage], int] = attrgetter("_cdata")
version_counter: Callable[[Tensor], int] = attrgetter("_version")  # an inference tensor has none
is_zero_tensor = Tensor._is_zerotensor  # forward-mode derivatives make these, which have no memory
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")

# The attributes in which a module keeps its hooks and children, which running it does not change.
MODULE_PLUMBING = frozenset(name for name in vars(nn.Module()) if name not in ("training", "_buffers"))


class DispatchMode(TorchDispatchMode):
    """Sees every operator below autograd."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports dynamo, which costs 100 MiB


def compute_alone() -> None:
    """Make this thread's operators run on it alone. `torch.set_num_threads` would reach later threads too."""
    torch.get_num_threads()  # a thread's first call sets the number
    with suppress(OSError, AttributeError):  # a build without OpenMP shares one pool of threads
        ctypes.CDLL(torch._C.__file__).omp_set_num_threads(1)


def free_matmul_buffers() -> None:
    """Return the buffers that MKL keeps for packing operands, if torch has MKL."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(torch._C.__file__).mkl_serv_free_buffers()


def is_watching(mode: DispatchMode) -> bool:
    """Whether an operator that this thread called now would reach the mode."""
    return mode in _get_current_dispatch_mode_stack()


def is_transformed() -> bool:
    """Whether this thread is inside forward-mode differentiation, or a transform of `torch.func` such as `vmap`."""
    return forward_ad._current_level >= 0 or torch._C._functorch.peek_interpreter_stack() is not None


def allocator_settings() -> str:
    """What CUDA's caching allocator was last given. torch 2.11 only tells what it was started with."""
    if ask := getattr(torch._C, "_accelerator_getAllocatorSettings", None):
        return ask()
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def without_storage(cls: type[Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that has a shape but no data."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def parameter_with_hook(values: Tensor, requires_grad: bool, hook: Callable[[Tensor], None] | None) -> nn.Parameter:
    """`nn.Parameter` and `register_post_accumulate_grad_hook`, at a third of the cost."""
    parameter = Tensor._make_subclass(nn.Parameter, values, requires_grad)
    if hook:
        parameter._post_accumulate_grad_hooks = OrderedDict({-1: hook})
    return parameter


def version(tensor: Tensor) -> int:
    """A count of the in-place changes to a tensor and its views."""
    return 0 if tensor.is_inference() else tensor._version


def packed_by(node: Any, name: str) -> object:
    """What the pack hook returned for a tensor that an autograd node saved. Reading it calls no unpack hook."""
    return getattr(node, f"_raw_saved_{name}").data


def norm_order(node: Any) -> float:
    """The order of the vector norm that made this autograd node."""
    return node._saved_ord


def storage_users(storage: UntypedStorage) -> int:
    """How many tensors view this storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def all_modules(root: nn.Module) -> list[nn.Module]:
    """The modules of `root.modules()`, breadth first and faster: that resumes a generator for each level above each."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """All that a module holds but its parameters and what `wrapped_call` put there."""
    return {name: value for name, value in vars(module).items() if name not in ("_parameters", "_compiled_call_impl")}


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def output_hooks(module: nn.Module) -> list[tuple[Callable[..., Any], bool]]:
    """A module's forward hooks, each with whether it also takes the call's keyword arguments."""
    return [(hook, key in module._forward_hooks_with_kwargs) for key, hook in module._forward_hooks.items()]


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def argument_names(operator: Operator) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_tensors(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    values = {**dict(zip(argument_names(operator), args, strict=False)), **kwargs}
    written = [values.get(arg.name) for arg in operator._schema.arguments if arg.alias_info and arg.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)]


def fake_tensor_mode() -> FakeTensorMode:
    """A fake mode whose tensors raise when asked for an address, since a kernel given none would crash the GPU."""
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def overridden_on_cpu(kernels: Mapping[Operator, Callable[..., Any]]) -> Iterator[None]:
    """Replace operators that are made of others, wherever they are called from, and above autograd."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for operator, kernel in kernels.items():
            library.impl(operator, kernel, "AutogradCPU")
        yield


@contextmanager
def wrapped_call(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send calls of a module to `wrapper(call, *args, **kwargs)`, outside its hooks, which may use its weights."""
    call, before = module._call_impl, vars(module).get("_compiled_call_impl")
    vars(module)["_compiled_call_impl"] = lambda *args, **kwargs: wrapper(call, *args, **kwargs)
    try:
        yield
    finally:
        del vars(module)["_compiled_call_impl"]
        if before is not None:
            vars(module)["_compiled_call_impl"] = before


def uncompiled_call(module: nn.Module) -> Callable[..., Any]:
    """What `module.compile()` would compile: its `forward` with its hooks."""
    return module._call_impl


def own_compiled_call(module: nn.Module) -> Callable[..., Any] | None:
    """What `module.compile()` has made, if anything."""
    call = vars(module).get("_compiled_call_impl")
    return call if hasattr(call, "_torchdynamo_orig_callable") else None


def compiled_with(module: nn.Module) -> Callable[..., Any] | None:
    """If the user has compiled this very module, a decorator that compiles alike, as far as torch remembers how."""
    if "_orig_mod" in module._modules:
        return vars(module)["dynamo_ctx"]
    is_compiled = own_compiled_call(module) or hasattr(module.forward, "_torchdynamo_orig_callable")
    return torch.compile if is_compiled else None


@contextmanager
def compiling_allowed() -> Iterator[None]:
    """Let `torch.compile` work inside `plain_calls`, and give a recompute the same graph as its forward had."""
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]  # it would trace them
    eval_frame: Any = torch._C._dynamo.eval_frame
    eval_frame._set_lru_cache(False)
    try:
        with torch.compiler.set_stance("default"):
            yield
    finally:
        eval_frame._set_lru_cache(True)
        for mode in reversed(modes):
            torch.overrides._push_mode(mode)


@contextmanager
def plain_calls() -> Iterator[None]:
    """Make `torch.utils.checkpoint` and `torch.compile` call straight through: the plan decides what is recomputed.

    Attention's fast path for evaluation is off too. It makes the whole matrix of scores, which the plan did not count.
    """

    def no_checkpoint(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    replacements = {
        "CheckpointFunction": SimpleNamespace(apply=lambda function, keep_generator, *args: function(*args)),
        "_checkpoint_without_reentrant_generator": no_checkpoint,
    }
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.callback(setattr, torch.utils.checkpoint, name, getattr(torch.utils.checkpoint, name))
            setattr(torch.utils.checkpoint, name, replacement)
        # Adding a parametrization, as peft does in each call for stacked experts, would `set_` a weight to itself.
        stack.callback(setattr, parametrize, "_maybe_set", maybe_set := parametrize._maybe_set)
        parametrize._maybe_set = lambda dest, src: None if dest is src else maybe_set(dest, src)
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        if "torch._dynamo" in sys.modules:  # otherwise nothing is compiled, and importing it costs 100 MiB
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def view_without_storage(
    cls: type[Tensor], shape: Any, stride: Any, offset: int | None, dtype: torch.dtype, device: torch.device
) -> Any:
    """Like `without_storage`, with the strides and offset of a view."""
    return Tensor._make_wrapper_subclass(cls, shape, stride, offset, dtype=dtype, device=device)


def is_running_a_model() -> bool:
    """Whether this thread is inside the call of a module, or is being traced."""
    calls = (frame.f_code is nn.Module._call_impl.__code__ for frame, _ in traceback.walk_stack(sys._getframe()))
    return bool(_get_current_dispatch_mode_stack()) or any(calls)


@contextmanager
def uncompiled(model: nn.Module) -> Iterator[Any]:
    """The model without the wrappers that `torch.compile` put around it or around its parts, for a while."""

    def bare(module: Any) -> Any:
        return bare(module._modules["_orig_mod"]) if module is not None and "_orig_mod" in module._modules else module

    with ExitStack() as stack:
        for module in all_modules(model):
            for name, child in module._modules.items():
                stack.callback(module._modules.__setitem__, name, child)
                module._modules[name] = bare(child)
        yield bare(model)


def uncompiled_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")
