"""The check that a new engine must pass, on the stand-in TensorRT, with faults planted in the engines that it runs."""

import logging
import re
import shutil
import weakref

import onnx_ir as ir
import pytest
import torch
from diffusers import FluxTransformer2DModel
from onnx_ir.tensor_adapters import TorchTensor, to_torch_dtype
from torch.utils.flop_counter import FlopCounterMode

import trt_attn
from tests.formats.edits import forget_digests, promise
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn import TrtAttnError
from trt_attn.backends import devices, memory
from trt_attn.backends.base import Unavailable
from trt_attn.backends.example_inputs import feed_at
from trt_attn.backends.ort import OrtCpu
from trt_attn.backends.runner import Workspace
from trt_attn.backends.tensorrt import timing_cache, toolchain
from trt_attn.backends.tensorrt.backend import TensorRT
from trt_attn.engine import reference
from trt_attn.errors import RequirementError
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle

pytestmark = pytest.mark.slow


# The smallest, tuned and largest calls have 1 x 4, 1 x 16 and 2 x 16 image tokens.
OPTIONS = {"size": "32..64", "batch": "1..2", "text_tokens": "1..4", "attention": "plugin", "launcher": "aot"}


@pytest.fixture
def world(monkeypatch, caplog, tmp_path):
    caplog.set_level(logging.INFO, "trt_attn")
    monkeypatch.setattr(timing_cache, "path_for", lambda toolchain: tmp_path / "timings")
    return pretend_tensorrt(monkeypatch, Cuda(monkeypatch))


@pytest.fixture
def bundle(trained_bundle, tmp_path):
    return shutil.copytree(trained_bundle, tmp_path / "bundle")


def scaled(model, name, factor):
    """The graph with that value multiplied, or None if it does not compute that value."""
    model = model.clone()
    if (value := ir.convenience.create_value_mapping(model.graph).get(name)) is None or not value.producer():
        return None
    constant = ir.val("fault", const_value=TorchTensor(torch.as_tensor(factor).to(to_torch_dtype(value.dtype))))
    model.graph.register_initializer(constant)
    wrong, value.name = ir.val(name, value.dtype, value.shape), "right"
    value.replace_all_uses_with(wrong, replace_graph_outputs=True)
    model.graph.insert_after(value.producer(), ir.node("Mul", [value, constant], outputs=[wrong]))
    return model


def plant(world, folder, block, factor, when=lambda calls: True):
    """In the last output of that block, in any engine that has it."""
    stage = next(stage for stage in Bundle.open(folder).manifest.stages if stage.path == block)
    name = list(stage.outputs.values())[-1]
    world.fault = lambda model, feed, calls: scaled(model, name, factor) if when(calls) else None


def test_a_sound_engine_runs_every_shape_and_then_the_first_again(world, bundle, caplog):
    record = engines.read_record(trt_attn.build(bundle, **OPTIONS))
    calls = [(*call["hidden_states"][:2], call["encoder_hidden_states"][1]) for call in world.engine._calls]
    assert calls == [(1, 4, 1), (1, 16, 4), (2, 16, 4), (1, 4, 1)]
    assert re.findall(r"At its (\w+) shapes .* matches ort-cpu", caplog.text) == ["smallest", "tuned", "largest"]
    assert (record.run.activation_bytes, record.run.gpu_bytes) == (world.engine.device_memory_size_v2, 80 * 10**9)
    trt_attn.build(bundle, **OPTIONS)
    assert len(world.built) == 1 and len(world.engine._calls) == 4


@pytest.mark.parametrize(
    ("block", "factor", "when", "said"),
    [
        ("transformer_blocks.1", torch.nan, lambda calls: True, r"smallest shapes \(.*\), sample has NaN"),
        ("single_transformer_blocks.1", [1.0] * 96 + [0.0] * 32, lambda calls: True, "error of sample is .* above"),
        ("transformer_blocks.0", torch.nan, lambda calls: calls[-1]["hidden_states"][0] == 2, "largest shapes"),
        ("single_transformer_blocks.0", -1, lambda calls: len(calls) > 1 and calls[-1] == calls[0], "after running"),
    ],
    ids=["NaN", "lost channels", "only in a batch", "only after a change of shape"],
)
def test_a_wrong_engine_is_refused_by_its_first_wrong_block(world, bundle, tmp_path, block, factor, when, said):
    old = trt_attn.build(bundle, **OPTIONS | {"size": 32, "batch": 1, "text_tokens": 1})
    plant(world, bundle, block, factor, when)
    with pytest.raises(TrtAttnError, match=f"built a wrong engine: .*{said}.* The first wrong block is {block}\\."):
        trt_attn.build(bundle, **OPTIONS)
    assert list(bundle.glob("*.engine")) == [old]
    assert not (tmp_path / "timings").exists()  # They would choose the same tactics again.


def test_a_shape_that_is_too_slow_to_compare_is_still_checked_for_nan(world, bundle, monkeypatch, caplog):
    weights = Bundle.open(bundle).manifest.weights_bytes / 2
    monkeypatch.setitem(reference.MOST_OPERATIONS, "ort-cpu", 2 * weights * 30)
    trt_attn.build(bundle, **OPTIONS)
    assert re.search("tuned shapes .* matches", caplog.text)
    assert re.search("largest shapes .* only for NaN and Inf, since a reference would take too long", caplog.text)
    plant(world, bundle, "transformer_blocks.1", torch.nan, lambda calls: calls[-1]["hidden_states"][0] == 3)
    with pytest.raises(TrtAttnError, match="largest shapes .* NaN .* block is transformer_blocks.1"):
        trt_attn.build(bundle, **OPTIONS | {"batch": "1..3"})


@pytest.mark.parametrize(("case", "options"), [("qwen", {"step_cache": True}), ("wan", {"frames": "1..5"})])
def test_masks_and_video_pass_at_sizes_for_which_the_products_are_rewritten(world, exported, tmp_path, case, options):
    folder = shutil.copytree(exported(case).path, tmp_path / "bundle")
    path = trt_attn.build(folder, size="32..256", batch=1, text_tokens="1..16", attention="stock", **options)
    assert engines.read_record(path).run


def test_ranges_that_leave_out_what_the_model_takes_are_refused_before_the_build(world, exported, tmp_path):
    folder = shutil.copytree(exported("wan from an image").path, tmp_path / "bundle")
    with pytest.raises(TrtAttnError, match=r"encoder_hidden_states in the shape \[1, 512, .* to \[2, 4, "):
        trt_attn.build(folder, **OPTIONS, frames=1)
    assert not world.built


@pytest.mark.parametrize("factor", [2, torch.nan])
def test_a_wrong_reference_on_the_gpu_costs_no_sound_engine(world, bundle, monkeypatch, caplog, factor):
    class WrongGpu(OrtCpu):
        name = "ort-cuda"

        def open_piece(self, piece, feed, threads=0):
            return super().open_piece(scaled(piece, "sample", factor) or piece, feed, threads)

    monkeypatch.setattr(reference, "OrtCuda", lambda bundle, device: WrongGpu(bundle, None))
    trt_attn.build(bundle, **OPTIONS)
    assert "the CPU decides" in caplog.text and caplog.text.count("the engine matches ort-cpu") == 3


def test_the_three_parts_of_a_step_cache_are_checked_together(world, bundle):
    plant(world, bundle, "single_transformer_blocks.0", torch.nan)
    with pytest.raises(TrtAttnError, match="block is single_transformer_blocks.0"):
        trt_attn.build(bundle, **OPTIONS, step_cache=True)


def test_a_deterministic_engine_must_repeat_its_bits(world, bundle):
    promise(bundle, deterministic=True)
    world.fault = lambda model, feed, calls: scaled(model, "sample", 1.01) if len(calls) == 4 else None
    with pytest.raises(TrtAttnError, match="a second run gives other bits.* Try narrower ranges"):
        trt_attn.build(bundle, **OPTIONS)


def test_a_fault_in_a_lora_branch_shows(world, trained_lora_bundle, tmp_path):
    """With its factors at zero, as for the base model, it would not."""
    folder = shutil.copytree(trained_lora_bundle, tmp_path / "bundle")

    def fault(model, feed, calls):
        name = "lora/transformer_blocks.1"
        if name in feed:
            feed[name] = 30 * feed[name]

    world.fault = fault
    with pytest.raises(TrtAttnError, match="block is transformer_blocks.1"):
        trt_attn.build(folder, **OPTIONS)


def test_a_module_is_checked_on_its_example_at_other_sizes(world, tmp_path, caplog):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Embedding(50, 32), torch.nn.Linear(32, 32)).bfloat16().eval()
    folder = trt_attn.export(module, (torch.randint(50, (2, 5)),), tmp_path / "m", dynamic_shapes=({1: "length"},))
    trt_attn.build(folder, range="length=2..9")
    assert "At its tuned shapes (length 9), the engine matches" in caplog.text
    world.fault = lambda model, feed, calls: scaled(model, model.graph.outputs[0].name, 1.2)
    with pytest.raises(
        TrtAttnError, match=r"smallest shapes \(length 2\), the error of .* is 0.2.* Try narrower ranges"
    ):
        trt_attn.build(folder, range="length=2..8")


class MaskedMean(torch.nn.Linear):
    def forward(self, x, mask):
        return (super().forward(x) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


@pytest.fixture(scope="module")
def pooling_bundle(tmp_path_factory):
    """Its example starts with two tokens of padding. `tokens` takes its range from --size unless --range gives one."""
    torch.manual_seed(0)
    example, shapes = (torch.randn(1, 5, 32), torch.tensor([[0.0, 0, 1, 1, 1]])), ({1: "tokens"}, {1: "tokens"})
    return trt_attn.export(
        MaskedMean(32, 32).eval(), example, tmp_path_factory.mktemp("m") / "m", dynamic_shapes=shapes
    )


@pytest.fixture
def pooling(pooling_bundle, tmp_path):
    return shutil.copytree(pooling_bundle, tmp_path / "pooling")


def test_a_module_may_give_nan_where_its_example_is_cut_down_to_padding(world, pooling, caplog):
    trt_attn.build(pooling, range="tokens=2..9")
    assert re.search(r"\(tokens 2\), .* only for NaN and Inf, since the model gives no finite", caplog.text)
    assert "At its tuned shapes (tokens 9), the engine matches" in caplog.text


def test_a_dimension_that_follows_from_others_is_checked_at_both_ends(world, pooling):
    trt_attn.build(pooling, size="2..3", text_tokens=1)
    assert [call["x"][1] for call in world.engine._calls] == [5, 10, 5]


def test_a_module_too_large_for_the_host_gets_no_reference_there(world, pooling, monkeypatch, caplog):
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    monkeypatch.setattr(reference, "compute", None)
    trt_attn.build(pooling, range="tokens=5..9")
    assert "reference cannot run on the CPU: it needs about" in caplog.text


def test_the_cost_of_a_reference_is_near_what_pytorch_counts(trained_pipeline, trained_bundle, pooling_bundle):
    """With this many tokens, attention is most of it, as in a video model."""
    opened, sizes = Bundle.open(trained_bundle), {"batch": 2, "image_tokens": 4096, "text_tokens": 8}
    feed = feed_at(opened, graph := opened.load_model().graph, sizes)
    theirs = FluxTransformer2DModel.from_pretrained(trained_pipeline / "transformer", dtype=torch.bfloat16).to("meta")
    with FlopCounterMode(display=False) as counter:
        theirs(**{name: x.to("meta") for name, x in feed.items()})
    assert reference.operations(opened, graph, sizes, feed) == pytest.approx(counter.get_total_flops(), rel=0.25)

    opened, sizes = Bundle.open(pooling_bundle), {"tokens": 100}
    feed = feed_at(opened, graph := opened.load_model().graph, sizes)
    assert reference.operations(opened, graph, sizes, feed) == pytest.approx(2 * 100 * 32 * 32, rel=0.25)


def test_a_reference_that_runs_out_of_memory_at_the_largest_shapes_keeps_the_others(world, bundle, monkeypatch, caplog):
    run = OrtCpu.run

    def short_of_memory(self, piece, feeds):
        if any(len(feed.get("hidden_states", ())) == 2 for feed in feeds):
            raise RequirementError("Failed to allocate memory.")
        return run(self, piece, feeds)

    monkeypatch.setattr(OrtCpu, "run", short_of_memory)
    trt_attn.build(bundle, **OPTIONS)
    assert re.findall(r"At its (\w+) shapes .* matches", caplog.text) == ["smallest", "tuned"]
    assert len(re.findall("cannot compute the engine's reference at its largest shapes .* allocate", caplog.text)) == 1


def test_the_check_leaves_nothing_on_the_gpu_and_reuse_needs_no_room_there(world, bundle, monkeypatch):
    workspaces, alive, make = weakref.WeakSet(), [], Workspace.__init__
    monkeypatch.setattr(Workspace, "__init__", lambda self: (make(self), workspaces.add(self))[0])
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: alive.append((world.engine is not None, len(workspaces))))
    path = trt_attn.build(bundle, **OPTIONS)
    assert alive[-1] == (True, 0)
    monkeypatch.setenv(memory.GPU_BYTES_VARIABLE, "1e6")  # as beside a running server
    assert trt_attn.build(bundle, **OPTIONS) == path


def test_the_parts_of_an_engine_that_streams_share_the_stated_memory(world, bundle, monkeypatch):
    trt_attn.build(bundle, **OPTIONS, step_cache=True, weight_streaming=True)
    world.activation_bytes, world.streamable_bytes = 10**9, 10 * 10**9
    monkeypatch.setenv(memory.GPU_BYTES_VARIABLE, "20e9")
    opened = Bundle.open(bundle)
    runners = TensorRT(opened).open(opened.load_model())._runners.values()
    assert [runner.resident_weights for runner in runners] == [10 * 10**9, 5_500_000_000, 0]


@pytest.mark.parametrize("factor", [torch.nan, [1.0] * 15 + [torch.inf]], ids=["everywhere", "in one channel"])
def test_a_graph_that_gives_nan_is_refused_before_the_build(world, bundle, factor):
    ir.save(scaled(ir.load(bundle / "model.onnx"), "sample", factor), bundle / "model.onnx")
    forget_digests(bundle)
    with pytest.raises(TrtAttnError, match="gives NaN or Inf on ONNX Runtime"):
        trt_attn.build(bundle, **OPTIONS)
    assert not world.built


@pytest.mark.parametrize("sound", [True, False])
def test_an_engine_that_could_not_run_is_checked_by_the_next_build(world, bundle, monkeypatch, caplog, sound):
    def no_cuda(index):
        raise Unavailable("this PyTorch has no CUDA")

    with monkeypatch.context() as patch:
        patch.setattr(devices, "cuda", no_cuda)
        path = trt_attn.build(bundle, **OPTIONS)
    assert engines.read_record(path).run is None
    assert "The engine is not run or checked, since this PyTorch has no CUDA" in caplog.text
    if sound:
        assert engines.read_record(trt_attn.build(bundle, **OPTIONS)).run and len(world.built) == 1
        return
    plant(world, bundle, "transformer_blocks.0", torch.nan)
    with pytest.raises(TrtAttnError, match=f"{path.name}, which had never run, was removed"):
        trt_attn.build(bundle, **OPTIONS)
    assert not list(bundle.glob("*.engine*"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_diffusers_which_rounds_in_other_places_is_within_the_limit(trained_pipeline, trained_bundle, dtype):
    opened = Bundle.open(trained_bundle)
    feed = feed_at(opened, (model := opened.load_model()).graph, {"batch": 2, "image_tokens": 64, "text_tokens": 8})
    (expected,) = reference.compute(OrtCpu(opened, None), model, [feed], ["sample"])
    theirs = FluxTransformer2DModel.from_pretrained(trained_pipeline / "transformer", dtype=dtype)
    with torch.no_grad():
        sample = theirs(**{name: x if x.dtype == torch.float32 else x.to(dtype) for name, x in feed.items()}).sample
    verdict = expected["sample"].verdict(sample)
    assert verdict and verdict.value > 0 and verdict.limit < 0.1


def test_one_builder_and_the_saved_timings_serve_every_engine_and_the_next_build(world, bundle, tmp_path):
    trt_attn.build(bundle, **OPTIONS, step_cache=True)
    assert (world.builders, world.timing_caches) == (1, [b"", b"+", b"++"])
    trt_attn.build(bundle, **OPTIONS)
    assert world.timing_caches[-1] == b"+++"
    (tmp_path / "timings").write_bytes(b"damaged")
    trt_attn.build(bundle, **OPTIONS | {"batch": 1})
    assert (world.timing_caches[-1], (tmp_path / "timings").read_bytes()) == (b"", b"+")


def test_timings_are_kept_apart_for_each_gpu_and_tensorrt(monkeypatch):
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    chain = toolchain.best_toolchain()
    paths = {timing_cache.path_for(chain)}
    paths.add(timing_cache.path_for(toolchain.Toolchain(chain.trt, type(chain.gpu)(0, "Other", "sm_80", (13, 0)))))
    monkeypatch.setattr(chain.trt, "__version__", "11.9")
    assert len(paths | {timing_cache.path_for(chain)}) == 3
