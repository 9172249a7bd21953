"""`export --quantize`: which layers, their weights, and calibration."""

import shutil
from collections import Counter
from functools import cache

import pytest
import torch
from safetensors.torch import save_file

import trt_attn
from tests.exporter import quantized_files as files
from tests.exporter.models import seeded
from tests.exporter.test_lora import TO_Q, lora_for
from tests.formats.edits import edit_json
from tests.quantization.bundles import CASES, calls_for
from trt_attn import TrtAttnError
from trt_attn.comparison.quantized import QuantizedLayers
from trt_attn.exporter import calibration, pytorch_model
from trt_attn.exporter.checkpoint import Checkpoint
from trt_attn.exporter.layer_formats import layer_formats
from trt_attn.exporter.options import checked_options
from trt_attn.exporter.passes import quantize_weight as passes
from trt_attn.families import family_for
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.captures import read_calls
from trt_attn.formats.schema import TensorSpec
from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import relative_error
from trt_attn.quantization import QuantizedWeight

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    @cache
    def get(family):
        changes = {"num_attention_heads": 1, "num_layers": 5 if family in ("qwen", "wan") else 1}
        seeded(family, **changes).save_pretrained(folder := tmp_path_factory.mktemp(family))
        return Checkpoint.open(folder)

    return get


def planned(checkpoint, rules, dtype="bf16", portable=False):
    options = checked_options(dtype, None, False, portable)
    family = family_for(checkpoint.config)
    return layer_formats(rules, checkpoint, family.model(dtypes.TORCH[dtype]), options, family)


def stored_layers(bundle, checkpoint):
    """Each layer's part of its GEMM in the bundle."""
    layers = QuantizedLayers(bundle, bundle.load_model().graph, checkpoint)
    records = bundle.manifest.linears()
    return {path: x for each in records for path, x in layers.by_layer(each, layers.stored(each)).items()}


def same_bits(a, b):
    pairs = (a.codes, b.codes), (a.row_scales(), b.row_scales())
    return a.global_scale == b.global_scale and all(x.view(torch.uint8).equal(y.view(torch.uint8)) for x, y in pairs)


@pytest.mark.parametrize(
    ("family", "blocks", "counts"),
    [
        ("flux1", 3, {"nvfp4": 22, "fp8": 4}),
        ("flux2", 3, {"nvfp4": 16}),
        ("chroma", 3, {"nvfp4": 22}),
        ("qwen", 1, {"nvfp4": 12, "fp8": 2}),
        ("wan", 1, {"nvfp4": 10}),
    ],
)
def test_by_default_only_the_inner_blocks_are_quantised(checkpoint_of, family, blocks, counts):
    chosen = {path: format for path, format in planned(checkpoint_of(family), "nvfp4").items() if format != "none"}
    owners = {tuple(path.split(".")[:2]) for path in chosen}
    assert Counter(chosen.values()) == counts and len(owners) == blocks
    assert all(name.endswith("blocks") and (blocks > 1 or index == "2") for name, index in owners)


def test_a_later_pattern_overrides_the_defaults_and_earlier_ones(checkpoint_of):
    flux = checkpoint_of("flux1")
    formats = planned(flux, ["single_*=int8,proj_out=FP8", "fp8", "single_*.1.attn=none"])
    assert formats["proj_out"] == formats["transformer_blocks.0.ff.net.2"] == "fp8"
    assert [formats[f"single_transformer_blocks.{index}.attn.to_q"] for index in "01"] == ["int8", "none"]
    assert Counter(planned(flux, {"x_embedder": "int8"}).values())["int8"] == 1
    assert planned(flux, "none") == planned(flux, None) == {}


@pytest.mark.parametrize(
    ("family", "rules", "options", "message"),
    [
        ("flux1", "fp4", {}, "Unknown --quantize 'fp4'; use one of: fp8, int8, nvfp4, none"),
        ("flux1", "blocks.0=fp8", {}, r"matches no linear layer. They are: .*transformer_blocks.\*.attn.to_q"),
        ("flux1", "time_text_embed=fp8", {}, r"text_embedder.linear_1 cannot be fp8, since its weight is \[128, 24\]"),
        ("wan", "condition_embedder=fp8", {}, "the model keeps it in fp32"),
        ("flux1", "fp8,*=none", {}, "leaves every layer in 16 bits"),
        ("flux1", "fp8", {"dtype": "fp32"}, "Add --dtype bf16"),
        ("flux1", "nvfp4", {"portable": True}, "Leave out --portable"),
    ],
)
def test_what_cannot_be_quantised_is_refused(checkpoint_of, family, rules, options, message):
    with pytest.raises(TrtAttnError, match=message):
        planned(checkpoint_of(family), rules, **options)


def test_a_module_cannot_be_quantised(tmp_path):
    with pytest.raises(TrtAttnError, match="quantize is only for a checkpoint"):
        trt_attn.export(torch.nn.Linear(16, 16), (torch.ones(16),), tmp_path, quantize="fp8")


def test_the_manifest_has_each_layers_format_and_must_be_true(quantized, tmp_path):
    manifest, attn = quantized("fp8").manifest, "transformer_blocks.0.attn"
    formats = [manifest.options.quantize[path] for path in ("x_embedder", "proj_out", f"{attn}.add_k_proj")]
    assert formats == ["fp8", "none", "none"]
    assert {f"{attn}.to_q+to_k+to_v", f"{attn}.add_q_proj", f"{attn}.add_v_proj"} < {x.path for x in manifest.linears()}

    file = shutil.copytree(quantized("fp8").path, tmp_path / "copy") / "manifest.json"
    edit_json(file, lambda content: content["options"]["quantize"].update(x_embedder="none"))
    with pytest.raises(TrtAttnError, match="options.quantize.x_embedder is 'none', expected one of: fp8"):
        Bundle.open(file.parent)
    edit_json(file, lambda content: content["stages"][0].pop("linears"))
    with pytest.raises(TrtAttnError, match="no record of x_embedder.codes"):
        Bundle.open(file.parent).load_model()


def test_a_lora_is_merged_before_quantising(quantized):
    bundle, layer = quantized("fp8"), "single_transformer_blocks.0.proj_mlp"
    plain, merged = (Checkpoint.open(bundle.source, loras=each) for each in ([], [bundle.source / "lora.bin"]))
    ours = stored_layers(bundle, merged)[layer].weight
    results = (
        QuantizedWeight.quantize(each.tensor(f"{layer}.weight", torch.bfloat16), "fp8") for each in (plain, merged)
    )
    assert [same_bits(ours, each) for each in results] == [False, True]


def test_a_checkpoints_own_codes_and_scales_pass_through(tmp_path):
    """A mixed ComfyUI file: NVFP4, FP8 with one scale for each tensor, and rotated INT8."""

    def layer_of(weight, _):
        return files.comfy_layer(weight, {(256, 1280): "int8", (768, 256): "fp8"}.get(weight.shape, "nvfp4"))

    files.write_single_file(file := tmp_path / "mixed.safetensors", "flux1", layer_of, None)
    checkpoint = Checkpoint.open(file)
    bundle = Bundle.open(
        trt_attn.export(file, tmp_path / "out", quantize="nvfp4,single_*.proj_out=int8", deterministic=True)
    )
    layers = stored_layers(bundle, checkpoint)
    assert {f"{path}.weight" for path in layers} == set(filter(checkpoint.stored_format, checkpoint.tensors))
    for path, linear in layers.items():
        own = checkpoint.stored_quantized(f"{path}.weight")
        assert (
            same_bits(linear.weight, own) and linear.weight.joins(own) and linear.weight.scales.ndim == own.scales.ndim
        )
    assert bundle.manifest.formats() == ["fp8", "int8", "nvfp4"]
    report = trt_attn.compare(bundle.path, size=32, layers="single_*.0")
    assert report.passed and any(each.view == "determinism" for each in report.layers)
    assert any("is itself quantised" in note for note in report.notes)

    save_file(lora_for({TO_Q: (256, 256)}, ""), lora := tmp_path / "lora.safetensors")
    with pytest.raises(TrtAttnError, match="to_q is already fp8 in the checkpoint, so rounding it again would lose"):
        planned(Checkpoint.open(file, loras=[lora]), "fp8")


def test_a_plain_cast_keeps_the_sensitive_layers_wide_and_another_format_warns(tmp_path, caplog):
    tensors = files.original_tensors(files.model_of("flux1"))
    cast = {key: x.to(torch.float8_e4m3fn) if x.ndim == 2 else x for key, x in tensors.items()}
    save_file(cast, file := tmp_path / "cast.safetensors")
    formats = planned(checkpoint := Checkpoint.open(file), "fp8")
    assert (formats["x_embedder"], formats["transformer_blocks.0.ff.net.2"], caplog.text) == ("none", "fp8", "")
    planned(checkpoint, "int8")
    assert "rounded a second time" in caplog.text


def test_a_stored_scale_of_zero_is_made_positive_and_nan_is_refused(tmp_path):
    def stored(codes, scales):
        layer = {"img_in.weight": codes.to(torch.float8_e4m3fn), "img_in.weight_scale": scales}
        save_file(files.original_tensors(files.model_of("flux1")) | layer, tmp_path / "model.safetensors")
        return passes.stored_weight(Checkpoint.open(tmp_path / "model.safetensors"), "x_embedder", "fp8")

    codes, scales = torch.ones(256, 64), torch.arange(256.0)
    usable = stored(codes, scales)
    assert usable.scales.all() and usable.dequantize().equal(codes * scales[:, None])
    codes[1, 0] = torch.nan
    with pytest.raises(TrtAttnError, match="x_embedder.weight in .* holds NaN"):
        stored(codes, scales)


@pytest.mark.parametrize(("marked", "format"), [("double_blocks.0.img_mlp.2", "none"), ("", "fp8")])
def test_a_layer_that_comfyui_keeps_in_full_precision_is_widened_unless_all_are(tmp_path, marked, format):
    def layer_of(weight, _):
        own, settings, meant = files.comfy_layer(weight, "fp8")
        return own, settings | {"full_precision_matrix_mult": not marked}, meant

    mark = files.as_tensor({"format": "float8_e4m3fn", "full_precision_matrix_mult": True})
    change = {f"{marked}.comfy_quant": mark} if marked else None
    files.write_single_file(file := tmp_path / "model.safetensors", "flux1", layer_of, None, change=change)
    checkpoint, layer = Checkpoint.open(file), "transformer_blocks.0.ff.net.2"
    formats = planned(checkpoint, "fp8")
    assert (formats[layer], formats["transformer_blocks.1.ff.net.2"]) == (format, "fp8")
    assert planned(checkpoint, f"fp8,{layer}=fp8")[layer] == "fp8"


class InMemory:
    """As `Rows`."""

    def __init__(self, weight):
        self.weight, self.shape, self.dtype = weight.bfloat16().float(), weight.shape, torch.bfloat16

    def __iter__(self):
        return iter(self.weight.split(100))


@pytest.mark.parametrize("format", ["fp8", "int8", "nvfp4"])
def test_codes_follow_from_a_merge_that_differs_in_the_last_bit_and_from_no_other(format):
    generator = torch.Generator().manual_seed(0)
    weight, noise = torch.randn(2, 128, 256, generator=generator).bfloat16()
    rows, amax = InMemory(weight), torch.rand(256, generator=generator)
    linear = passes.quantize_weight(rows, format, amax)
    for steps in (-1, 1, torch.randint(-1, 2, weight.shape, generator=generator, dtype=torch.int16)):
        near = InMemory((weight.view(torch.int16) + steps).view(torch.bfloat16))  # Each amax moves too.
        again = passes.quantize_rest(near, format, linear.weight.pre_quant_scale, linear.low_rank)
        assert not same_bits(again.weight, linear.weight) and passes.follows_from(near, linear)
    one_row = weight.clone()
    one_row[-1] += noise[-1] / 20
    for wrong in (weight + noise / 500, weight * 1.02, one_row):
        assert not passes.follows_from(InMemory(wrong), linear)


def test_the_branch_takes_what_an_exact_svd_would():
    generator = torch.Generator().manual_seed(0)
    u, v = (torch.linalg.qr(torch.randn(size, 256, generator=generator)).Q for size in (384, 256))
    rows = InMemory(u * torch.arange(1, 257) ** -0.7 @ v.T)
    up, down = passes.quantize_weight(rows, "nvfp4").low_rank
    assert (rows.weight - up.float() @ down.float()).norm() < 1.02 * torch.linalg.svdvals(rows.weight)[32:].norm()


def test_smoothing_tames_loud_channels_and_survives_silent_ones():
    generator = torch.Generator().manual_seed(0)
    weight, x = torch.randn(64, 64, generator=generator), torch.randn(200, 64, generator=generator)
    x[:, 3::16] *= 100
    weight[:, 3::16] /= 100
    x[:, 5], weight[:, 6] = 0, 0
    rows = InMemory(weight)
    plain, smoothed = (passes.quantize_weight(rows, "int8", amax)(x) for amax in (None, x.abs().amax(0)))
    assert relative_error(smoothed, x @ rows.weight.T) < relative_error(plain, x @ rows.weight.T) / 4


def test_calibration_measures_what_hooks_on_the_whole_model_see(quantized):
    bundle, (family, changes, _) = quantized("nvfp4"), CASES["nvfp4"]
    model, seen = seeded(family, **changes).float(), {}
    for record in bundle.manifest.linears():
        hook = lambda _, given, path=record.path: seen.setdefault(path, []).append(given[0].abs().max().item())  # noqa: E731
        model.get_submodule(record.layers[0]).register_forward_pre_hook(hook)
    for call in calls_for(model):
        model(**calibration.cast_floats(call, torch.float32))
    assert bundle.manifest.options.calibration_calls == 4
    for record in bundle.manifest.linears():
        largest = {"fp8": 448, "int8": 127, "nvfp4": 6 * 448}[record.format]
        assert record.input_scale * largest == pytest.approx(max(seen[record.path]), rel=0.04)  # bf16's drift
        assert (record.smoothed, record.rank) == (record.format == "int8", 16 * (record.format == "nvfp4"))


def test_calls_give_the_same_ranges_together_or_apart_and_bad_ones_are_refused(quantized, tmp_path, monkeypatch):
    bundle, path = quantized("nvfp4"), "transformer_blocks.5.img_mlp.net.2"
    checkpoint, capture = Checkpoint.open(bundle.source), bundle.source / "capture"

    def measured(*files, dtype="bf16"):
        family = family_for(checkpoint.config)
        inputs = bundle.manifest.inputs
        inputs = {
            name: TensorSpec(dtype=spec.dtype.replace("bf16", dtype), shape=spec.shape) for name, spec in inputs.items()
        }
        return calibration.Calibration(files).measure(checkpoint, family, dtype, inputs, [path])[path]

    def changed(calls=2, **changes):
        module = type("Model", (torch.nn.Module,), {"forward": lambda self, **_: None})()
        with trt_attn.capture(module, tmp_path / "changed", step="all"):
            for _ in range(calls):
                module(**next(read_calls(capture)) | changes)
        return tmp_path / "changed"

    together = measured(capture)
    monkeypatch.setattr(calibration, "_WAITING_CALLS", 3)
    assert measured(capture, changed()).equal(together)
    assert (measured(changed()) < together).any()  # A model of one step has one timestep.
    with pytest.raises(TrtAttnError, match="single calls at 1 of the schedule's steps.*would be clipped"):
        measured(changed(calls=1))
    with pytest.raises(TrtAttnError, match=r"does not fit this model: hidden_states is \[1, 16, 7\]"):
        measured(changed(hidden_states=torch.ones(1, 16, 7)))
    with pytest.raises(TrtAttnError, match="does not fit this model: .*pooled_projections"):
        measured(changed(pooled_projections=torch.ones(1, 4)))
    with pytest.raises(TrtAttnError, match="holds NaN or Inf in fp16. Export with --dtype bf16"):
        measured(changed(hidden_states=torch.full((1, 16, 64), 1e5)), dtype="fp16")
    with pytest.raises(TrtAttnError, match="--calibration is for quantised layers"):
        trt_attn.export(bundle.source, tmp_path / "out", calibration=capture)


def test_capture_takes_every_step_of_every_prompt(trained_pipeline, tmp_path):
    from diffusers import FluxPipeline
    from safetensors import safe_open

    pipe = FluxPipeline.from_pretrained(trained_pipeline, dtype=torch.float32)
    with trt_attn.capture(pipe, file := tmp_path / "capture", step="all"):
        for prompt in ("a red circle", "a blue cross"):
            pipe(prompt, height=32, width=32, num_inference_steps=3, max_sequence_length=16, output_type="latent")
    times = [call["timestep"].item() for call in read_calls(file)]
    assert times[:3] == times[3:] == sorted(set(times), reverse=True)
    assert sum(key.startswith("encoder_hidden_states") for key in safe_open(file, "pt").keys()) == 2  # noqa: SIM118
    with pytest.raises(TrtAttnError, match="Nothing was captured"), trt_attn.capture(pipe, file, step="all"):
        pass


def test_a_large_layer_is_widened_in_parts_with_the_same_result(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    given = [torch.randint(-9, 9, shape, generator=generator).bfloat16() for shape in ((2, 3, 16), (10, 16), (10,))]
    monkeypatch.setattr(pytorch_model, "_WIDENED", 64)
    with pytorch_model.arithmetic(torch.bfloat16, torch.device("cpu")):
        actual = torch.nn.functional.linear(*given)
    assert actual.equal(torch.nn.functional.linear(*(x.double() for x in given)).bfloat16())
