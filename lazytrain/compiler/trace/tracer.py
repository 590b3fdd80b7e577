"""Runs one step of a model, on fake or on streamed real tensors, and leaves the model as it found it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lazytrain.compiler.trace.cuda_kernels import as_on_cuda
from lazytrain.compiler.trace.dataflow import DataFlow
from lazytrain.compiler.trace.effects import Effects, refuse_lasting_freezes, refuse_other_parameters
from lazytrain.compiler.trace.identical_blocks import IdenticalBlocks
from lazytrain.compiler.trace.measurements import Call, Pass, Work
from lazytrain.compiler.trace.profiler import Observer, OpProfiler, StandIn
from lazytrain.compiler.trace.rollback import Caches, ProgramState
from lazytrain.compiler.trace.sharding import CountingPeers, Share, SplitPositions
from lazytrain.compiler.trace.traced_call import TracedCall
from lazytrain.compiler.trace.values import CPU, Values
from lazytrain.distributed.expert_parts import CutExperts
from lazytrain.distributed.wraps import wrapped
from lazytrain.errors import ModelError
from lazytrain.hooks.autocast import Autocast
from lazytrain.hooks.batches import Batch, LossFn, compute_loss, mapped, on_device, tensors_of
from lazytrain.hooks.lazy_logits import finish
from lazytrain.hooks.mixed_types import mixed_types
from lazytrain.hooks.provenance import tapping
from lazytrain.hooks.randomness import generators_untouched
from lazytrain.hooks.snapshot import Contents
from lazytrain.hooks.stash import SharedStorages, tensors_in
from lazytrain.hooks.walk import Binding, Overrides, Walk, intercepted
from lazytrain.ir.base import Device
from lazytrain.ir.mesh import LAYER_AXES, Axis
from lazytrain.ir.precision import Precision
from lazytrain.models.layers import find_layers
from lazytrain.models.prepare import (
    TrainingSettings,
    buffer_dtypes,
    exposed_buffers,
    is_training,
    is_transformers_model,
)
from lazytrain.models.weights import Weight, bound_for_call, order_kept


class NeedsWholeModel(ModelError):
    """The weights cannot be streamed, because the step is not one pass forward through the layers and one back."""


@dataclass(frozen=True)
class Target:
    """The device that a plan is for."""

    device: Device = "cpu"
    is_here: bool = False  # whether it is this machine's GPU
    budget_bytes: int = field(default=0, compare=False)  # what a trace may take of a GPU


@dataclass(frozen=True)
class Subject:
    """What is being compiled: the model and its loss, its precision, one rank's share of it, and the target device."""

    model: nn.Module
    weights: Sequence[Weight]
    dtypes: Sequence[torch.dtype]
    precision: Precision
    loss_fn: LossFn | None
    share: Share = field(default_factory=Share)
    target: Target = Target()
    cut: CutExperts | None = None

    def layers(self, opened: Collection[str]) -> dict[str, nn.Module]:
        return self.cut.layers(frozenset(opened)) if self.cut else find_layers(self.model, opened)

    def attached(self) -> AbstractContextManager[Any]:
        """Give the model the parts that its experts are cut into, if any, for a trace."""
        return self.cut.attached() if self.cut else nullcontext()


class Tracer(Walk):
    """Walks one training step, and measures each call of a layer into `calls`.

    `chunk_rows` names the layers that may hold the head, with the rows in a chunk of the loss.
    """

    skips_ignored_rows = False

    def __init__(
        self,
        subject: Subject,
        layers: Mapping[str, nn.Module],
        chunk_rows: Mapping[str, int],
        values: Values,
        *,
        may_imitate: bool = True,
    ) -> None:
        super().__init__()
        self._subject, self._layers, self.chunk_rows, self.values = subject, layers, chunk_rows, values
        self._indices = {id(weight.original): index for index, weight in enumerate(subject.weights)}
        self.owned = {path: tuple(self._indices[id(p)] for p in layer.parameters()) for path, layer in layers.items()}
        self.profiler = OpProfiler(subject.weights, subject.dtypes, values)
        self.calls: list[Call] = []
        self.changes_state = False
        self.written_between_layers: str | None = None
        self.uses_other_rng = False
        self._positions = SplitPositions(subject.share.wraps)
        self.dataflow = DataFlow()
        self.tensor_left_on: str | None = None
        self._traced_calls: list[TracedCall] = []
        self._num_calls: Counter[str] = Counter()
        self._leaves: list[Tensor] = []
        self._hooks: list[RemovableHandle] = []
        self._in_scope: list[StandIn] = []
        self._usual: dict[Weight, Tensor] = {}  # what stands for each weight outside its layer
        self._pass = Pass()
        self._growth: dict[int, int] = {}
        # Inside a split module, a layer's collectives depend on the calls before it.
        inside_wraps = tuple(f"{wrap.path}." for wrap in subject.share.wraps)
        may_imitate &= not any(path.startswith(inside_wraps) for path in layers)
        self.identical = IdenticalBlocks(layers, self.profiler, fake=self.values.fake, enabled=may_imitate)
        self.chunked_heads: set[str] = set()

    @contextmanager
    def prepared(self, batch: Batch) -> Iterator[Batch]:
        """Put stand-ins in place of the model's tensors and intercept its layers. Yields the batch to trace with."""
        subject, model = self._subject, self._subject.model
        with ExitStack() as stack:
            stack.callback(self._clean_up)
            stack.callback(Caches().clear_of, self.profiler.has_made)
            stack.callback((program := ProgramState(model, subject.loss_fn)).restore)
            stack.callback(self.profiler.undo_writes)
            stack.enter_context(order_kept(model))
            generators = stack.enter_context(generators_untouched(self.values.device))
            stack.enter_context(self._as_on_the_target())
            stack.enter_context(TrainingSettings(model).applied())
            stack.enter_context(torch.enable_grad())
            dtypes = {id(buffer): dtype for _, _, buffer, dtype in buffer_dtypes(model, subject.precision)}

            def copied(tensor: Tensor) -> Tensor:
                is_weight = id(tensor) in self._indices
                return tensor if is_weight else self.values.copy(tensor, dtypes.get(id(tensor), tensor.dtype))

            batch = on_device(batch, CPU, subject.precision)
            batch = mapped(batch, lambda _, value: copied(value) if isinstance(value, Tensor) else value)
            data = tensors_of(batch).values()
            self.mixed_types = mixed_types(subject.precision, [*data, *exposed_buffers(model)])
            share = subject.share
            peers: dict[Axis, CountingPeers] = {
                axis: CountingPeers(axis, size, self.profiler, self._positions, self._bookmark)
                for axis in LAYER_AXES
                if (size := getattr(share, axis)) > 1
            }
            stack.enter_context(
                wrapped(model, share.wraps, peers, num_pieces=share.num_pieces, own_rows=share.ep_has_rows)
            )
            stack.enter_context(Contents(model, plumbing=True).restored(copied))
            stack.enter_context(self.values.entered())
            stack.enter_context(self.profiler)
            if self.values.device != CPU:
                stack.enter_context(self.profiler.watching_addresses())
            self._usual = dict(self._bind(range(len(subject.weights)), None).pairs)
            stack.enter_context(bound_for_call(self._usual.items()))
            stack.enter_context(intercepted(self._layers, self.call_layer))
            self._shared = SharedStorages([*data, *model.buffers()])
            yield batch
            self.uses_other_rng = generators.others_advanced()
            self.changes_state |= self.uses_other_rng or program.has_counted()

    @contextmanager
    def _as_on_the_target(self) -> Iterator[None]:
        """Make autograd, autocast and the choice of kernels behave as they do in a run on the target device."""
        target, device = self._subject.target, self.values.device
        with ExitStack() as stack:
            # As in a run, backward stays on this thread and autocast keeps no copies.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(Autocast(torch.device(target.device)).standing_in_on(device).entered())
            if target.device == "cuda" and device == CPU:
                stack.enter_context(as_on_cuda())
            if target.device == "cuda" and any(map(is_transformers_model, self._subject.model.modules())):
                from lazytrain.models import hf

                # Without FlashAttention, a batch with no padding saves most: no other kernel takes grouped heads.
                has_flash = device == CPU or torch.cuda.get_device_capability(device) >= (8, 0)
                stack.enter_context(hf.heads_left_grouped(lambda key: key.itemsize > 2 or not has_flash))
            yield

    def forward(self, batch: Batch, observer: Observer | None = None) -> Tensor:
        model = self._subject.model
        self._begin(Call("", 0, type(model).__name__, (), training=is_training(model), needs_backward=True))
        self.profiler.observers += [observer] if observer else []
        self._effects, self._last_run = Effects(model, follows_switches=observer is None), 0
        with self.mixed_types:
            loss, _ = compute_loss(model, batch, self._subject.loss_fn)
        refuse_lasting_freezes(self._usual)
        for position in self._effects.switching_layers():
            self.calls[position].switches = True
        self.changes_state, self.tensor_left_on = self._effects.changed_state(), self._effects.tensor_left_on()
        self.written_between_layers = self._effects.written_between_layers()
        return loss

    def step(self, batch: Batch) -> None:
        """Trace forward and backward, inside `prepared`."""
        self.profiler.observers += [
            self.dataflow.observe,
            *[self._positions.observe] * self._subject.share.splits_between_layers,
        ]
        root, _ = finish(self.forward(batch))
        self.profiler.observers.clear()
        self.dataflow.finish(root)
        if not root.requires_grad:
            raise ModelError("The loss depends on no trainable weight. Unfreeze some, or check loss_fn.")
        refuse_other_parameters(root, leaves := [*self._leaves, *self.identical.anchors])
        self._leave_forward()
        self.backward_layer, used_in_forward = len(self._traced_calls), set(self.profiler.used_elsewhere)
        self.arrive(len(self._traced_calls) - 1)
        root.backward(torch.ones_like(root), inputs=[leaf for leaf in leaves if leaf.requires_grad])
        self.arrive(0)
        self._switch(Pass())
        self.profiler.used_elsewhere |= self.identical.complete(self.profiler.used_elsewhere - used_in_forward)

    def _forward_layer(self, path: str, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.backward_layer is not None:
            raise NeedsWholeModel(f"it calls {path} again during backward")
        self._leave_forward()
        self._effects.before_call()
        before, for_ranks = self._traced_calls[-1], self._subject.share.splits_between_layers
        trained = any(self._subject.weights[index].original.requires_grad for index in self.owned[path])
        traced_call = self._begin(
            Call(path, self._num_calls[path], type(module).__name__, self.owned[path], needs_backward=trained)
        )
        self._num_calls[path] += 1
        traced_call.call.training = is_training(module)
        position, arguments = len(self._traced_calls) - 1, (args, tuple(kwargs.values()))
        traced_call.enter(module, arguments, before)
        self.dataflow.enter(traced_call.call, arguments)
        if for_ranks:
            self._positions.enter(path, tensors_in(arguments))
        with tapping(module, wanted=for_ranks) as taps:
            output = self.identical.call(
                traced_call, args, kwargs, partial(self._measure, path, position, run, args, kwargs)
            )
        self.dataflow.leave(output, taps, left_traces=traced_call.changed_containers)
        traced_call.call.backward_reads_weights &= torch.is_grad_enabled()  # as a reference model's does not
        traced_call.leave(tensors_in(arguments), tensors_in(output))
        self._effects.note_call(path, traced_call.written_buffers, ran=self._last_run == position)
        self._growth[position] = self.profiler.peak_bytes - traced_call.call.forward.entry_bytes
        return output

    def _measure(self, path: str, position: int, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        module, traced_call, binding = (
            self._layers[path],
            self._traced_calls[position],
            self._bind(self.owned[path], position),
        )
        self._last_run = position
        binding.adjust(Overrides((weight for weight, _ in binding.pairs), self._usual))
        call = partial(self._record, traced_call, module, run, args, kwargs)
        return self._run_bound(module, call, binding, traced_call.hooks, self.chunk_rows.get(path), first=True)

    def _record(
        self, traced_call: TracedCall, module: nn.Module, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        return traced_call.record(module, run, args, kwargs)

    def _bind(self, indices: Sequence[int], position: int | None) -> Binding:
        """Make stand-ins for the weights of the layer at `position`, or with None for code outside all layers."""
        stand_ins = [self.profiler.stand_in(index, in_scope=position is not None) for index in indices]
        self._in_scope, binding = stand_ins if position is not None else [], Binding()
        for stand_in in stand_ins:
            leaf = stand_in.leaf
            binding.pairs.append((self._subject.weights[stand_in.index], leaf))
            binding.deposits[id(leaf)] = partial(self._deposit, position or 0, leaf) if leaf.requires_grad else None
            if leaf.requires_grad:
                self._hooks.append(leaf.register_post_accumulate_grad_hook(partial(self._deliver, position)))
                self._leaves.append(leaf)
        return binding

    def _deliver(self, position: int | None, leaf: Tensor) -> None:
        """Count the copy of a weight's gradient into the arena, and free the gradient as a run does."""
        if leaf.grad is not None:
            if position is not None:
                self.arrive(position)
            self.profiler.work += Work(0, 2 * leaf.numel() * leaf.element_size(), 1)
            leaf.grad = None

    def _deposit(self, position: int, leaf: Tensor) -> tuple[Tensor, bool]:
        self.arrive(position)
        with self.profiler.paused():
            return torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device), True

    def _begin(self, call: Call) -> TracedCall:
        self._switch(call.forward)
        self.calls.append(call)
        self._traced_calls.append(
            TracedCall(call, self.profiler, self._shared, partial(self.arrive, len(self._traced_calls)))
        )
        return self._traced_calls[-1]

    def _leave_forward(self) -> None:
        self.calls[-1].has_lazy_head = bool(self.heads)
        if any(head.reached_loss for head in self.heads):
            self.chunked_heads.add(self.calls[-1].path)
        self._close_heads()
        for stand_in in self._in_scope:
            self.profiler.retire(stand_in)
        self._in_scope = []

    def _bookmark(self) -> Callable[[], None]:
        """A function that moves backward on to the present layer, for a collective that autograd may reach first."""
        position = len(self._traced_calls) - 1 if self.backward_layer is None else self.backward_layer
        return lambda: None if self.inside_layer else self.arrive(position)

    def _cannot_stream(self, cause: str) -> NeedsWholeModel:
        return NeedsWholeModel(cause)

    def _out_of_order(self, layer: int) -> NeedsWholeModel:
        return NeedsWholeModel(f"it takes gradients through {self.calls[layer].path} outside the backward pass")

    def _backward_layer(self, layer: int) -> None:
        assert self.backward_layer is not None
        while self.backward_layer > layer:
            if self.backward_layer < len(self._traced_calls):
                self._traced_calls[self.backward_layer].end_backward()
            self.backward_layer -= 1
            traced_call = self._traced_calls[self.backward_layer]
            self._switch(traced_call.call.backward)
            # A replay peaks as the forward did, on top of what backward holds.
            self.profiler.peak_bytes += self._growth.get(self.backward_layer, 0) * traced_call.call.needs_backward
            traced_call.start_backward()

    def _switch(self, following: Pass) -> None:
        """End the pass that is being measured, and count from here on for the following one."""
        profiler, ending = self.profiler, self._pass
        ending.work, ending.collectives, ending.peak_bytes = profiler.work, profiler.collectives, profiler.peak_bytes
        ending.edge_bytes = max(ending.entry_bytes, profiler.live_bytes)
        profiler.work, profiler.collectives, profiler.work_share, profiler.peak_bytes = (
            Work(),
            [],
            1.0,
            profiler.live_bytes,
        )
        self._pass, following.entry_bytes = following, profiler.live_bytes

    def _clean_up(self) -> None:
        self.profiler.close()
        while self._hooks:  # the collector cannot see a cycle through them
            self._hooks.pop().remove()
        self._traced_calls, self._leaves, self._in_scope, self.heads = [], [], [], []
        self._usual = {}
        self.identical.close()
