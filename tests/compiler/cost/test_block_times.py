import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import lazytrain
from lazytrain.compiler.cost import block_times
from lazytrain.compiler.cost.hardware import device_name
from lazytrain.ir import codec
from tests.support import quantised
from tests.support.plans import hardware, ops_of

PAUSE = 0.03


class Clock:
    """Stands in for `time`. A reading takes a millisecond, and a block as long as it says."""

    now = 0.0

    @classmethod
    def perf_counter(cls):
        cls.now += 1e-3
        return cls.now


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm, self.dropout = nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Dropout(0.1)

    def forward(self, hidden):
        Clock.now += PAUSE
        return hidden + self.dropout(self.norm(self.inner(hidden)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, inputs):
        for block in self.blocks:
            inputs = block(inputs)
        return inputs.square().mean()


@pytest.fixture(autouse=True)
def small_blocks_are_timed(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(block_times, "_LEAST_FLOPS", 0)
    monkeypatch.setattr(block_times, "_SECONDS", 0)
    monkeypatch.setattr(block_times, "_room_bytes", lambda _: 1 << 28)
    monkeypatch.setattr(block_times, "time", Clock)
    monkeypatch.setattr("lazytrain.compiler.trace.timing.time", Clock)


def planned(name=None, model=None, **options):
    profile = hardware("cpu").model_copy(update={"name": name or device_name("cpu")})
    batch = {"inputs": torch.ones(512, 64)}
    return lazytrain.compile(model or Model(), batch, device="cpu", hardware=profile, device_memory="1GiB", **options)


def forward_seconds(plan):
    return [layer.forward_seconds for layer in plan.layers if layer.module_type == "Block"]


def test_every_block_gets_the_time_that_one_took_beside_the_matmuls():
    plan = planned()
    matmuls = (PAUSE + 2e-3) / 1e-3  # the clock is read twice more after a block, and once after the matmuls
    expected = matmuls * block_times.kernels.reference_seconds(plan.hardware)
    assert forward_seconds(plan) == pytest.approx([expected] * 4, rel=0.02)
    assert plan.step_seconds > 4 * expected > 10 * planned("another CPU").step_seconds


def test_a_timing_changes_no_decision():
    timed, modelled = (
        [op.model_copy(update={"seconds": 0}) for op in ops_of(plan)] for plan in (planned(), planned("another CPU"))
    )
    assert timed == modelled


def test_a_second_compile_gives_the_same_bytes(monkeypatch):
    first = planned()
    monkeypatch.setitem(globals(), "PAUSE", 1.0)
    assert codec.encode(planned()) == codec.encode(first)


def test_a_damaged_cache_is_measured_again(tmp_path):
    first = planned()
    (path,) = tmp_path.glob("lazytrain/blocks/*.json")
    path.write_text("{")
    assert forward_seconds(planned()) == pytest.approx(forward_seconds(first))


def test_timing_leaves_the_model_and_the_generator_as_they_were():
    model = Model()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert min(forward_seconds(planned(model=model))) > 10 * max(forward_seconds(planned("another CPU", model)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_no_trace_outlives_compile():
    model = Model()
    planned(model=model)
    model = weakref.ref(model)  # which every trace refers to
    gc.collect()
    assert model() is None


def test_a_forward_that_is_cut_short_leaves_torchs_settings_as_they_were():
    class Careless(Model):
        def forward(self, inputs):
            torch.set_float32_matmul_precision("medium")
            torch.backends.mkldnn.enabled = False
            loss = super().forward(inputs)
            torch.set_float32_matmul_precision("highest")
            torch.backends.mkldnn.enabled = True
            return loss

    assert min(forward_seconds(planned(model=Careless()))) > PAUSE
    assert (torch.get_float32_matmul_precision(), torch.backends.mkldnn.enabled) == ("highest", True)


def test_each_type_of_autocast_is_timed_on_its_own(tmp_path):
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype):
            planned()
    assert len(list(tmp_path.glob("lazytrain/blocks/*.json"))) == 2


def test_timing_stops_at_the_budget_and_is_tried_again_later(monkeypatch):
    with monkeypatch.context() as patch:
        # This leaves less than one of the profile's matrices.
        patch.setattr(block_times, "_room_bytes", lambda _: 22 << 20)
        assert forward_seconds(planned()) == forward_seconds(planned("another CPU"))
    assert min(forward_seconds(planned())) > PAUSE


def test_a_recompute_takes_about_as_long_as_the_timed_forward():
    plan = planned(activations="recompute")
    seconds = [op.seconds for op in ops_of(plan) if op.kind == "recompute"]
    assert len(seconds) == 4
    assert seconds == pytest.approx(forward_seconds(plan), rel=0.02)


def test_quantised_blocks_are_timed(tmp_path):
    quantised.built("llama").save_pretrained(tmp_path / "model")
    model = quantised.adapted(lazytrain.load(tmp_path / "model", quantize="nf4"))
    profile = hardware("cpu").model_copy(update={"name": device_name("cpu")})
    plan = lazytrain.compile(model, quantised.batches()[0], hardware=profile, device_memory="1GiB")
    seconds = [layer.forward_seconds for layer in plan.layers if layer.module_type == "LlamaDecoderLayer"]
    assert seconds == pytest.approx([2 * block_times.kernels.reference_seconds(profile)] * len(seconds), rel=0.2)
    (path,) = tmp_path.glob("lazytrain/blocks/*.json")
    timed = block_times._CACHED.validate_json(path.read_bytes())
    assert max(forward.work.unpacking_bytes for forward, _ in timed.values()) > 0  # or unpacking is priced twice
