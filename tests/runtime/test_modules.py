"""The bundle of any module, through build, load and compare."""

import itertools
import json
import shlex
import shutil

import onnx_ir as ir
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import trt_attn
from tests.runtime.pipelines import bare_pipeline
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from tests.serving import client
from trt_attn import TrtAttnError
from trt_attn.backends.limits import Limits
from trt_attn.backends.profile import named_bounds
from trt_attn.formats import repository
from trt_attn.formats.bundle import EXAMPLE, Bundle
from trt_attn.formats.example import Example
from trt_attn.formats.schema import TensorSpec
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.nodes import fused_nodes, read_node, spec_of
from trt_attn.plugins.cuda import device
from trt_attn.serving import protocol

pytestmark = pytest.mark.slow


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


class Awkward(nn.Module):
    """It has nested arguments and results, constants, and attention over a buffer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.project = nn.Linear(32, 32)
        self.register_buffer("table", randn(1, 2, 5, 32))

    def forward(self, x, pair, gain=1.0, *, extra=None, flip=False):
        keys = self.project(pair[0]) + pair[1]
        out = sdpa(x, keys, keys * 2) * gain + sdpa(x, self.table, self.table)
        logits = out.sum(-1).masked_fill(extra["hidden"], -torch.inf)
        return {"out": out, "rest": (logits, None, logits.argmax(-1))}


def awkward_inputs(queries=6, keys=9):
    pair = randn(1, 2, keys, 32)
    hidden = torch.arange(queries) % 3 == 1
    return {"extra": {"hidden": hidden}, "gain": 0.5, "pair": [pair, pair], "x": randn(1, 2, queries, 32)}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    dynamic = {"x": {2: "queries"}, "pair": [{2: "tokens"}] * 2, "extra": {"hidden": {0: "queries"}}}
    folder = tmp_path_factory.mktemp("module") / "bundle"
    return trt_attn.export(Awkward(), awkward_inputs(), folder, dynamic_shapes=dynamic, deterministic=True)


@pytest.fixture
def folder(shared, tmp_path):
    return shutil.copytree(shared, tmp_path / "bundle")


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(device, "gpus", tuple)


def test_fluxs_vae_decoder_with_its_attention_in_fp32(tmp_path, monkeypatch):
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    flux = {"latent_channels": 16, "use_post_quant_conv": False}
    vae = AutoencoderKL(**blocks, **flux, block_out_channels=(64, 512), layers_per_block=0)
    for name, weight in vae.eval().requires_grad_(False).named_parameters():
        if "norm" in name:
            weight.uniform_(0.5, 1.5)
    example, dynamic = randn(1, 16, 4, 6).bfloat16(), {"sample": {2: "latent_height", 3: "latent_width"}}
    out = trt_attn.export(vae.bfloat16().decoder, example, tmp_path / "vae", dynamic_shapes=dynamic, precision="fp32")
    op, (q, *_) = read_node(*fused_nodes(Bundle.open(out).load_model().graph))
    assert (op.precision, q.dtype, q.shape[2:]) == ("fp32", "bf16", (1, 512))
    with pytest.raises(TrtAttnError, match="Add: --range latent_height=LOW..HIGH --range latent_width=LOW..HIGH"):
        trt_attn.build(out)
    report = trt_attn.compare(out)
    assert report.passed and [each.kind for each in report.layers] == ["FlashAttention", "model"]

    latents = randn(1, 16, 7, 5).bfloat16()
    plain, exact = vae.decode(latents).sample, vae.float().decode(latents.float()).sample
    assert relative_error(Example.of(Bundle.open(out)).reference.popitem()[1], vae.decoder(example.float())) < 1e-5
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    trt_attn.build(out, range=["latent_height=4..8", "latent_width=4..6..8"], attention="plugin", launcher="aot")
    vae.decoder = trt_attn.load(out, backend="tensorrt")
    assert relative_error(vae.decode(latents).sample, exact) < 2 * relative_error(plain, exact)


def test_t5_with_a_mask(tmp_path, no_gpu):
    from transformers import T5Config, T5EncoderModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 64, "d_kv": 64, "d_ff": 96, "num_layers": 2, "num_heads": 2}
    model = T5EncoderModel(T5Config(**sizes, feed_forward_proj="gated-gelu")).eval().requires_grad_(False).bfloat16()

    def tokens(batch, length):
        mask = torch.arange(length) < torch.arange(length, length - batch, -1)[:, None]
        return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}

    dynamic = {name: {0: "batch", 1: "length"} for name in tokens(1, 1)}
    out = trt_attn.export(model, tokens(2, 12), tmp_path / "t5", dynamic_shapes=dynamic)
    assert Bundle.open(out).manifest.fusion["FlashAttention"] == 2
    assert Bundle.open(out).manifest.source.guards == []
    assert trt_attn.build(out, range={"length": "1..512"}).stat().st_size
    for shape in ((1, 1), (3, 200)):  # The longer one passes the last bucket of relative positions.
        assert trt_attn.compare(out, source=model, inputs=tokens(*shape)).passed
    loaded, given = trt_attn.load(out), tokens(1, 7)
    result = loaded(**given, output_hidden_states=False)
    assert result[0] is result.last_hidden_state and (loaded.dtype, loaded.device.type) == (model.dtype, "cpu")
    with pytest.raises(TrtAttnError, match="cannot honour output_hidden_states: it is True, but was False"):
        loaded(**given, output_hidden_states=True)


def test_it_is_called_as_the_module_was(shared):
    given = awkward_inputs(4, 11)
    given["pair"][1] = given["pair"][1].flip(2)  # The example had one tensor twice.
    expected = Awkward()(**given)
    result = trt_attn.load(shared)(given["x"], tuple(given["pair"]), 0.5, extra=given["extra"], flip=False)
    torch.testing.assert_close(dict(result), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gain": 2}, "cannot honour gain: it is 2, but was 0.5"),
        ({"gain": ...}, "cannot honour gain: it is 1.0, but was 0.5"),
        ({"flip": True}, "cannot honour flip"),
        ({"unknown": torch.ones(1)}, "cannot honour unknown: it is a tensor"),
        ({"x": ...}, "x is missing"),
        ({"extra": {}}, "extra.hidden is missing"),
        ({"pair": [randn(1, 2, 9, 32)]}, "pair: it is a list of 1, but was a list of 2"),
        ({"x": randn(1, 2, 6, 32).half()}, r"x is fp16 \[1, 2, 6, 32\], expected fp32 \[1, 2, queries, 32\]"),
        ({"x": randn(2, 2, 6, 32)}, r"x is fp32 \[2, 2, 6, 32\], expected"),
        ({"x": randn(1, 2, 7, 32)}, "has queries = [67], but .* has [67]"),
        ({"x": randn(1, 2, 6, 32).requires_grad_()}, "x requires a gradient"),
    ],
)
def test_what_the_graph_cannot_honour_is_refused_by_name(shared, changes, message):
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.load(shared)(**{name: x for name, x in (awkward_inputs() | changes).items() if x is not ...})


def test_compare_writes_its_files_and_checks_each_promise(shared, tmp_path):
    files = {name: tmp_path / f"{name}.json" for name in ("json", "html", "save_inputs", "save_outputs")}
    report = trt_attn.compare(shared, **files)
    assert report.passed and report.complete and all(file.stat().st_size for file in files.values())
    assert [(each.path, each.view) for each in report.layers if each.view != "isolated"] == [
        *((path, "determinism") for path in ("Awkward", "Awkward#2")),
        *[("", "shipped")] * 2,
    ]
    with pytest.raises(TrtAttnError, match="the bundle"):
        trt_attn.compare(shared, json=shared / EXAMPLE)


def test_a_wrong_weight_fails_against_the_record_and_against_the_module(shared, folder, tmp_path):
    weights = Bundle.open(folder).path / "model.onnx.data"
    (torch.from_file(str(weights), True, weights.stat().st_size // 4)).mul_(1.001)
    report = trt_attn.compare(folder, html=tmp_path / "report.html")
    assert (report.passed, report.first_failure) == (False, "") and "in its weights" in report.remedy
    (changed := Awkward()).project.bias.data[0] += 0.01
    assert not trt_attn.compare(shared, source=changed).passed
    assert trt_attn.compare(shared, source=changed, tolerance=0.05).passed


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, cache=None):
        return self.function(x, cache)


STEPS = itertools.count(1)


class Remembering(nn.Module):
    """Its state is a plain attribute."""

    earlier = 0

    def forward(self, x):
        result, self.earlier = x + self.earlier, x
        return result


def test_a_table_that_is_made_on_first_use_is_no_state(tmp_path):
    class Lazy(nn.Module):
        def forward(self, x):
            if not hasattr(self, "table"):
                self.table = torch.arange(8.0)
            return x + self.table

    module, x = Lazy().eval(), randn(4, 8)
    bundle = trt_attn.export(module, x, tmp_path / "bundle", dynamic_shapes={"x": {0: "rows"}})
    for model in (trt_attn.load(bundle), module):
        assert torch.equal(model(x[:3]), x[:3] + torch.arange(8.0))


def test_a_write_into_a_cached_tensor_is_refused_and_an_ignored_axis_is_warned_of(tmp_path, caplog):
    def function(x, cache):
        cache[0].copy_(x[0])
        return -x

    dynamic = {"x": {0: "rows", -1: "width"}, "cache": [None]}
    with pytest.raises(TrtAttnError, match="A call of the module changes cache, which a call of a bundle cannot"):
        trt_attn.export(Calling(function), (randn(3, 8), [randn(8)]), tmp_path / "bundle", dynamic_shapes=dynamic)
    assert "width on axis -1 of a tensor of shape [3, 8], which has no effect" in caplog.text


@pytest.mark.parametrize(
    ("function", "axes", "message"),
    [
        (lambda x, _: -x, {0: "batch"}, "batch is 1 in the example.*2 or more"),
        (lambda x, _: x @ torch.ones(8), {1: "width"}, "only where axis 1 of x is 8. Take that axis out"),
    ],
)
def test_why_a_module_cannot_be_traced_is_named(tmp_path, function, axes, message):
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.export(Calling(function), randn(1, 8), tmp_path / "bundle", dynamic_shapes={"x": axes})


def test_a_range_that_comes_from_the_default_size_is_warned_of(folder, monkeypatch, caplog):
    pretend_tensorrt(monkeypatch, cuda := Cuda(monkeypatch))
    trt_attn.build(folder, range=["queries=2..8", "tokens=4..16"], attention="plugin", launcher="aot")
    assert "--size" not in caplog.text
    cuda.free_bytes = 0  # The warning must come even before a refusal, which it may explain.
    with pytest.raises(TrtAttnError, match="This build needs about"):
        trt_attn.build(folder, range="queries=2..8", attention="plugin", launcher="aot")
    assert "which makes it 262145..4194816. Add: --range tokens=LOW..HIGH" in caplog.text


def test_a_lora_for_a_text_encoder_that_is_a_bundle_is_refused(shared):
    pipe = bare_pipeline("FluxPipeline", text_encoder=trt_attn.load(shared))
    lora = {f"text_encoder.encoder.layers.0.self_attn.q_proj.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}
    with pytest.raises(TrtAttnError, match="also changes the text encoder, but that Awkward is a bundle"):
        pipe.load_lora_into_text_encoder(lora, None, pipe.text_encoder, "text_encoder")


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential(nn.ReLU(inplace=True)).eval(), "changes input, "),
        (nn.Sequential(nn.BatchNorm1d(8)), "changes 0.running_mean, 0.running_var.*Call eval"),
        (nn.Sequential(nn.Identity(), nn.Dropout(0.5)), r"training mode, and has dropout .* \(1\)"),
        (Calling(lambda x, _: x + torch.randn_like(x)).eval(), "draws random numbers.*pass the noise as an argument"),
        (Remembering().eval(), "another result when it is called again"),
        (Calling(lambda x, _: x * next(STEPS)).eval(), "another result when it is called"),
    ],
)
def test_state_and_randomness_are_refused_and_leave_the_module_and_its_inputs_as_they_were(tmp_path, module, message):
    x, before = randn(4, 8), {name: tensor.clone() for name, tensor in module.state_dict().items()}
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.export(module, x, tmp_path / "bundle")
    assert x.equal(randn(4, 8))
    torch.testing.assert_close(dict(module.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 64}, "--size is for a checkpoint"),
        ({"prompt": "a boat"}, "--prompt is for a checkpoint"),
        ({"inputs": awkward_inputs()}, "need the module too"),
        ({"source": "a folder"}, "its source is that module"),
        ({"layers": "other"}, "matches no layer"),
    ],
)
def test_options_that_do_not_suit_a_module(shared, options, message):
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.compare(shared, **options)


def test_a_bundle_without_a_record_takes_the_graphs_inputs(folder):
    """As those of release 0.1.0."""
    feed = (example := Example.of(Bundle.open(folder))).inputs
    (folder / EXAMPLE).write_bytes(b"damaged")
    with pytest.raises(TrtAttnError, match="has changed since the export"):
        trt_attn.compare(folder)
    manifest = json.loads((folder / "manifest.json").read_text())
    outputs = Bundle.open(folder).manifest.source.call.names()[1]
    del manifest["source"]["call"], manifest["source"]["example"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    torch.testing.assert_close(trt_attn.load(folder)(**feed), tuple(example.baseline[name] for name in outputs))
    with pytest.raises(TrtAttnError, match="no recorded outputs"):
        trt_attn.compare(folder)


def test_on_tensorrt_a_size_outside_the_range_gets_the_command(folder, monkeypatch):
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    trt_attn.build(folder, range=["queries=2..8", "tokens=4..16"], attention="plugin", launcher="aot")
    loaded = trt_attn.load(folder, backend="tensorrt")
    torch.testing.assert_close(dict(loaded(**awkward_inputs(3, 16))), Awkward()(**awkward_inputs(3, 16)))
    assert trt_attn.compare(folder, backend="tensorrt").passed
    with pytest.raises(TrtAttnError, match="The tokens is 17, but .* covers 4..16. Run: .* --range tokens=4..17"):
        loaded(**awkward_inputs(3, 17))


def test_it_is_served_with_every_output(shared, tmp_path):
    call, given = Bundle.open(shared).manifest.source.call, awkward_inputs(4, 11)
    arrays = {name: x.numpy() for name, x in call.feed((), given).items()}
    folder = trt_attn.deploy(shared, tmp_path / "repository", backend="python")
    # Stored repositories of a module name this.
    (folder / "transformer/1/model.py").write_text("from trt_attn.serving.module import TritonPythonModel\n")
    with trt_attn.serve(folder, http_port=0, grpc_port=0, metrics_port=0) as server:
        with pytest.raises(Exception, match="has queries = [34], but .* has [34]"):
            client.infer(server, "grpc", "transformer", arrays | {"x": arrays["x"][:, :, :3]})
        outputs, _ = client.infer(server, "http", "transformer", arrays)
        program = protocol.example(repository.latest(folder), server.grpc)
        exec(program, printed := {})
    torch.testing.assert_close({name: torch.tensor(x) for name, x in outputs.items()}, call.outputs(Awkward()(**given)))
    assert {x.shape for x in printed["arrays"].values()} == {(1, 2, 6, 32), (1, 2, 9, 32), (6,)}


def test_its_engine_is_deployed_with_its_tensors(folder, tmp_path, monkeypatch):
    pretend_tensorrt(monkeypatch, Cuda(monkeypatch))
    trt_attn.build(folder, range=["queries=2..8", "tokens=4..16"], attention="plugin", launcher="aot")
    for option in ("size", "pipeline"):
        with pytest.raises(TrtAttnError, match=f"--{option} is for a diffusion transformer"):
            trt_attn.deploy(folder, tmp_path / "repository", backend="python", **{option: "64"})
    written = trt_attn.deploy(folder, tmp_path / "repository")
    config = repository.config_for(written, "transformer", 1)
    assert (config.backend, repository.latest(written).ranges) == ("tensorrt", {"queries": (2, 8), "tokens": (4, 16)})
    assert [list(each.dims) for each in config.output] == [[1, 2, -1, 32], [1, 2, -1], [1, 2]]


def test_for_the_onnxruntime_backend_only_bf16_tensors_become_fp32(tmp_path):
    class Pair(nn.Module):
        def forward(self, x, order):
            return x.argmax(-1), x[order] * 2

    inputs = randn(3, 8).bfloat16(), torch.tensor([2, 0])
    bundle = trt_attn.export(Pair(), inputs, tmp_path / "bundle", portable=True)
    written = trt_attn.deploy(bundle, tmp_path / "repository", backend="onnxruntime")
    graph, deployment = ir.load(written / "transformer/1/model.onnx").graph, repository.latest(written)
    for values, specs in ((graph.inputs, deployment.inputs), (graph.outputs, deployment.outputs)):
        assert {value.name: TensorSpec.of(spec_of(value)) for value in values} == specs
        assert sorted(spec.dtype for spec in specs.values()) == ["fp32", "int64"]
    scalar = trt_attn.export(nn.MSELoss(), (randn(3), randn(3) + 1), tmp_path / "scalar")
    with pytest.raises(TrtAttnError, match=r"is fp32 \[\], which cannot be served"):
        trt_attn.deploy(scalar, tmp_path / "refused")


SPECS = {"x": TensorSpec(dtype="fp32", shape=["batch", "2*rows", "text_tokens", "image_tokens", "tokens"])}


@given(st.dictionaries(st.sampled_from(["batch", "2*rows"]), st.lists(st.integers(1, 10**6), min_size=2, max_size=2)))
def test_printed_ranges_give_the_same_bounds(ends):
    ranges = {name: tuple(sorted(each)) for name, each in ends.items()}
    rules = shlex.split(Limits(ranges, 1, "", "", in_pixels=False).flags())[1::2]
    assert {name: each[::2] for name, each in named_bounds(SPECS, rules, ()).items()} == ranges


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("rows=1..2", r"NAME is one of: batch, 2\*rows"),
        ("1..2", "write NAME=LOW..HIGH"),
        ("batch=0..2", "whole numbers from 1"),
        ("batch=1-2", "whole numbers from 1"),
        ("batch=4..2", "write batch=2..4"),
        (["batch=1", "batch=2"], "another --range both set batch"),
        ("image_tokens=4", "--size both set image_tokens"),
        ("tokens=4", "takes no --range"),
    ],
)
def test_bad_ranges(rules, message):
    with pytest.raises(TrtAttnError, match=message):
        named_bounds(SPECS, rules, ["size"])
