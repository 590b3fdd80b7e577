"""What LazyTrain assumes of each private name of torch. The names of transformers are in `models/test_hf.py`."""

import ctypes
import gc
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from lazytrain.system import internals

aten = torch.ops.aten


class Operators(internals.DispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_the_operators_of_forward_and_backward():
    x = torch.ones(2, requires_grad=True)
    with Operators() as mode:
        x.tanh().sum().backward()
    assert {aten.tanh.default, aten.tanh_backward.default} <= set(mode.seen)
    assert all(isinstance(operator, internals.Operator) for operator in mode.seen)


def test_a_dispatch_mode_does_not_import_dynamo():
    code = """
import sys, torch
from lazytrain.hooks.selective import Recording, Results
with Recording(Results(torch.device("cpu"))):
    torch.ones(1) + 1
sys.exit("torch._dynamo" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_fake_tensors_take_no_memory_and_can_be_left_for_a_while():
    real = torch.ones(1)
    with internals.FakeTensorMode(allow_non_fake_inputs=True):
        huge = torch.empty(1 << 40) + real
        assert aten.lift_fresh(real).item() == 1
        with internals.unset_fake_temporarily():
            assert type(real + 1) is torch.Tensor
    assert isinstance(huge, internals.FakeTensor)
    assert huge.untyped_storage().nbytes() == 4 << 40


def test_trees():
    tree = {"a": [1, ("two", 3)]}
    assert internals.tree_leaves(tree) == [1, "two", 3]
    assert internals.tree_map_only(int, str, tree) == {"a": ["1", ("two", "3")]}


def test_a_tensor_without_storage_has_metadata_and_dispatches_to_its_class():
    class Hollow(torch.Tensor):
        __torch_function__ = internals.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            raise LookupError(func)

    hollow = internals.without_storage(Hollow, (1 << 20, 1 << 20), torch.bfloat16, torch.device("cpu"))
    assert (hollow.numel(), hollow.dtype, hollow.device.type) == (1 << 40, torch.bfloat16, "cpu")
    with pytest.raises(LookupError, match=r"aten\.sum"):
        hollow.sum()


def test_torch_functions_can_be_switched_off():
    class Subclass(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return "subclass"

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return "mode"

    special, plain = Subclass([1.0]), torch.ones(1)
    assert special.dim() == "subclass"
    with internals.as_plain_tensors():
        assert special.dim() == 1
    with Mode():
        assert plain.dim() == "mode"
        with internals.no_function_modes():
            assert plain.dim() == 1


def test_a_version_counts_changes_through_views():
    tensor = torch.zeros(2)
    before = internals.version(tensor)
    tensor.detach()[0].add_(1)
    assert internals.version(tensor) == before + 1
    with torch.inference_mode():
        assert internals.version(torch.zeros(2)) == 0


def test_a_storage_has_one_key_and_counts_its_tensors():
    tensor = torch.zeros(2)
    storage, view = tensor.untyped_storage(), tensor[1:]
    assert internals.storage_key(view.untyped_storage()) == internals.storage_key(storage)
    assert internals.storage_key(tensor.clone().untyped_storage()) != internals.storage_key(storage)
    assert internals.storage_users(storage) == 2
    del tensor, view
    gc.collect()
    assert internals.storage_users(storage) == 0


def test_a_module_reads_its_tensors_from_these_dicts():
    module, weight, mean = nn.BatchNorm1d(2), nn.Parameter(torch.ones(2)), torch.ones(2)
    module.register_buffer("derived", torch.ones(1), persistent=False)
    internals.own_parameters(module)["weight"], internals.own_buffers(module)["running_mean"] = weight, mean
    assert module.weight is weight
    assert module.running_mean is mean
    assert internals.is_persistent(module, "running_mean")
    assert not internals.is_persistent(module, "derived")


def test_plumbing_is_all_that_a_bare_module_holds_but_its_mode_and_buffers():
    assert set(vars(nn.Module())) - internals.MODULE_PLUMBING == {"training", "_buffers"}
    assert {"_parameters", "_modules"} <= internals.MODULE_PLUMBING
    module = nn.Linear(2, 2)
    with internals.wrapped_call(module, print):
        assert set(internals.own_attributes(module)) == set(vars(nn.Linear(2, 2))) - {"_parameters"}


def test_hooks_are_found():
    module = nn.Linear(2, 2)
    assert not internals.forward_hooks(module)
    assert not internals.has_gradient_hooks(module.weight)
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    module.weight.register_hook(print)
    module.bias.register_post_accumulate_grad_hook(print)
    assert internals.forward_hooks(module) == [print, repr]
    assert all(map(internals.has_gradient_hooks, module.parameters()))


def test_an_operator_names_its_arguments_and_those_that_it_writes():
    a, b = torch.ones(1), torch.ones(1)
    assert internals.argument_names(aten.add.Tensor) == ["self", "other", "alpha"]
    assert internals.written_tensors(aten.add.Tensor, (a, b), {}) == []
    assert list(map(id, internals.written_tensors(aten.add_.Tensor, (a, b), {}))) == [id(a)]
    assert list(map(id, internals.written_tensors(aten.add.out, (a, a), {"out": b}))) == [id(b)]


def test_a_wrapped_call_goes_around_the_hooks_and_is_undone():
    module, order = nn.Identity(), []
    module.register_forward_pre_hook(lambda *_: order.append("hook"))
    before = set(vars(module))
    with internals.wrapped_call(module, lambda call, x: order.append("wrapper") or call(x + 1)):
        assert module(1) == 2
    assert module(1) == 1
    assert order == ["wrapper", "hook", "hook"]
    assert set(vars(module)) == before


@pytest.mark.parametrize("reentrant", [False, True])
def test_plain_calls_switch_checkpointing_off(reentrant):
    def num_calls():
        calls = []
        x = torch.ones(1, requires_grad=True)
        checkpoint(lambda x: calls.append(1) or x.sin().sin(), x, use_reentrant=reentrant).backward()
        return len(calls)

    with internals.plain_calls():
        assert num_calls() == 1
    assert num_calls() == 2


def test_plain_calls_switch_compiling_off():
    compiled = torch.compile(lambda x: x + 1, backend=lambda *_: pytest.fail("it was compiled"))
    with internals.plain_calls():
        assert compiled(torch.ones(1)) == 2


def test_dispatch_modes_and_autocast_can_be_left_for_a_while():
    ones = torch.ones(2, 2)
    with Operators() as mode, torch.autocast("cpu"):
        assert internals.is_watching(mode)
        with internals.no_dispatch_modes(), internals.no_autocast():
            assert not internals.is_watching(mode)
            assert (ones @ ones).dtype == torch.float32
    assert not mode.seen


def test_a_parameter_made_with_a_hook_calls_it_with_its_gradient_in_place():
    values, seen = torch.ones(2), []
    parameter = internals.parameter_with_hook(values, True, lambda it: seen.append(it.grad.tolist()))
    (parameter * 3).sum().backward()
    assert (type(parameter), parameter.data_ptr(), seen) == (nn.Parameter, values.data_ptr(), [[3, 3]])


def test_all_modules_are_found_once():
    shared = nn.Linear(1, 1)
    model = nn.Sequential(shared, nn.Sequential(shared, nn.Tanh()))
    model.add_module("absent", None)
    assert sorted(map(id, internals.all_modules(model))) == sorted(map(id, model.modules()))


def test_a_fake_tensor_has_no_address():
    with internals.fake_tensor_mode(), pytest.raises(RuntimeError, match="data pointer"):
        torch.ones(1).data_ptr()


def test_an_operator_made_of_others_can_be_replaced_for_a_while():
    ones = torch.ones(1, 1, 2, requires_grad=True)
    with internals.overridden_on_cpu({aten.scaled_dot_product_attention.default: lambda query, *_, **__: query * 5}):
        assert nn.functional.scaled_dot_product_attention(ones, ones, ones).sum() == 10
    assert nn.functional.scaled_dot_product_attention(ones, ones, ones).sum() == 2


def test_the_call_of_a_module_is_noticed():
    module, seen = nn.Identity(), []
    module.register_forward_hook(lambda *_: seen.append(internals.is_running_a_model()))
    module(1)
    assert [*seen, internals.is_running_a_model()] == [True, False]


def test_the_wrappers_of_torch_compile_come_off_for_a_while():
    inner = nn.Sequential(torch.compile(nn.Linear(1, 1), backend="eager"))
    model = torch.compile(inner, backend="eager")
    names = list(model.state_dict())
    with internals.uncompiled(model) as bare:
        assert list(bare.state_dict()) == list(map(internals.uncompiled_name, names)) == ["0.weight", "0.bias"]
    assert list(model.state_dict()) == names


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="all threads share one pool")
def test_one_thread_can_give_up_its_intra_op_threads():
    program = """
import torch
from concurrent.futures import ThreadPoolExecutor
from lazytrain.system.internals import compute_alone
torch.set_num_threads(2)
for setup in (compute_alone, None):
    print(ThreadPoolExecutor(1, initializer=setup).submit(torch.get_num_threads).result())
print(torch.get_num_threads())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["1", "2", "2"]


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="only MKL keeps them")
def test_the_buffers_of_matmuls_can_be_freed():
    assert hasattr(ctypes.CDLL(torch._C.__file__), "mkl_serv_free_buffers")
    ones = torch.ones(256, 256)
    before = ones @ ones
    internals.free_matmul_buffers()
    assert torch.equal(ones @ ones, before)
