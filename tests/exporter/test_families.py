"""Every family against its unmodified diffusers class."""

import math
import re
import shutil
from types import SimpleNamespace

import onnx
import onnx_ir as ir
import pytest
import torch
from safetensors.torch import save_file

import trt_attn
from tests.exporter.models import CASES, CONFIGS, original_tensors, seeded, without_weights
from trt_attn import TrtAttnError
from trt_attn.backends.example_inputs import feed_at
from trt_attn.families import family_for
from trt_attn.families.dimensions import with_derived
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.schema import TensorSpec, dynamic_dimensions
from trt_attn.lora.inputs import zeros_for
from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.nodes import count_fusions, fused_nodes, spec_of
from trt_attn.plugins.cuda import device
from trt_attn.plugins.ort import session
from trt_attn.sizes import Size

pytestmark = pytest.mark.slow


JOIN, LAST_SUM = "before.single_transformer_blocks.0", "before.single_transformer_blocks.1"
# Attention modules, FusedQKNormRope nodes and FlashAttention nodes
FUSED = {"fill with controlnet": (5, 5, 5), "flux3": (5, 5, 5), "chroma": (4, 4, 8), "ip adapters": (2, 2, 6)}
FUSED |= {"qwen": (2, 2, 2), "qwen edit": (2, 2, 2), "wan": (4, 2, 4), "wan from an image": (4, 2, 6)}


def run(bundle, arguments):
    family = family_for(bundle.manifest.source.config, bundle.manifest.options.controlnet)
    inputs = family.graph_inputs(arguments)
    feed = {name: inputs[name].to(dtypes.TORCH[spec.dtype]) for name, spec in bundle.manifest.inputs.items()}
    model = bundle.load_model()
    return session.run(session.create_session(model, bundle.path), feed | zeros_for(model.graph))["sample"]


def example(bundle, size, batch, text_tokens, frames=1):
    family = family_for(bundle.manifest.source.config, bundle.manifest.options.controlnet)
    return family.example_inputs(size, batch, text_tokens, torch.Generator().manual_seed(3), frames)


@pytest.mark.parametrize("case", CASES)
def test_it_is_fully_fused_and_passes_compare_at_two_sizes(exported, case):
    bundle = exported(case)
    onnx.checker.check_model(bundle.path / "model.onnx", full_check=True)
    graph, fusion = bundle.load_model().graph, bundle.manifest.fusion
    assert not any(node.op_type in ("Softmax", "Attention") for node in graph)
    assert not {None, ir.DataType.DOUBLE} & {value.dtype for node in graph for value in node.outputs}
    expected = FUSED.get(case, (4, 4, 4))
    assert (fusion["attention_modules"], fusion["FusedQKNormRope"], fusion["FlashAttention"]) == expected
    for size in ("96x64", "64x160"):
        report = trt_attn.compare(bundle.path, backend="ort-cpu", size=size)
        assert [layer for layer in report.layers if not layer.passed] == []
        assert {layer.path for layer in report.layers} >= {stage.path for stage in bundle.manifest.stages[1:]} | {""}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("grid", "batch", "text_tokens", "frames"), [((1, 1), 1, 1, 1), ((5, 3), 3, 9, 4)])
def test_every_dimension_is_dynamic(exported, case, grid, batch, text_tokens, frames):
    bundle, (family, changes, _) = exported(case), CASES[case]
    arguments = example(bundle, Size(*(side * bundle.manifest.patch for side in grid)), batch, text_tokens, frames)
    assert relative_error(run(bundle, arguments), seeded(family, **changes).float()(**arguments).sample) < 0.02


@pytest.mark.parametrize("case", ["flux3", "qwen edit", "wan from an image"])
def test_each_dimensions_name_gives_its_true_size(exported, case):
    """ONNX Runtime shares one buffer between values whose shapes have the same names."""
    manifest, model = (bundle := exported(case)).manifest, bundle.load_model()
    sizes = {
        name: {"batch": 3, "reference_tokens": 1, "text_tokens": 512}.get(name, 4)
        for name in dynamic_dimensions(manifest.inputs)
    }
    sizes = with_derived({name: size for name, size in sizes.items() if name != "tokens"})
    named = [
        x
        for node in model.graph
        for x in node.outputs
        if x.shape and x.shape.is_dynamic() and not x.shape.has_unknown_dim()
    ]
    specs = {value.name: TensorSpec.of(spec_of(value)) for value in named}
    feed = feed_at(bundle, model.graph, sizes)
    model.graph.outputs[:] = named
    found = session.run(session.create_session(model, bundle.path), feed)
    assert {name: x.shape for name, x in found.items()} == {name: spec.sized(sizes) for name, spec in specs.items()}


@pytest.mark.parametrize("case", ["flux2 dev", "flux3", "chroma", "qwen edit", "wan", "wan from an image"])
def test_tensorrt_builds_it(exported, case, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "gpus", tuple)
    bundle = exported(case)
    path = trt_attn.build(shutil.copytree(bundle.path, tmp_path / "bundle"), size="64..128", batch="1..2")
    assert path.stat().st_size > 0.9 * bundle.manifest.weights_bytes
    assert (b"tokens must equal text_tokens + image_tokens" in path.read_bytes()) == (case in ("chroma", "qwen edit"))


def test_kontext_appends_its_reference_image_as_more_tokens(shared_bundle):
    from tests.seeded_models import seeded_flux

    bundle = Bundle.open(shared_bundle)
    arguments, reference = example(bundle, Size(64, 64), 1, 9), example(bundle, Size(48, 80), 1, 9)
    arguments["hidden_states"] = torch.cat([arguments["hidden_states"], -reference["hidden_states"]], 1)
    arguments["img_ids"] = torch.cat([arguments["img_ids"], reference["img_ids"] + torch.tensor([1, 0, 0])])
    assert relative_error(run(bundle, arguments), seeded_flux().float()(**arguments).sample) < 0.02


@pytest.mark.parametrize("controlnet", ["2,0,repeat", "4"])
def test_residuals_are_dealt_out_as_diffusers_does(controlnet, tmp_path):
    (model := seeded("flux1", torch.float32, num_layers=5, num_single_layers=0, num_attention_heads=1)).save_pretrained(
        tmp_path / "model"
    )
    bundle = Bundle.open(trt_attn.export(tmp_path / "model", tmp_path / "bundle", controlnet=controlnet))
    arguments = example(bundle, Size(32, 16), 1, 3)
    assert relative_error(run(bundle, arguments), model(**arguments).sample) < 1e-5


@pytest.mark.parametrize("case", ["fill with controlnet", "flux2 dev", "chroma"])
def test_no_single_block_joins_or_splits_the_streams(exported, case):
    bundle = exported(case)
    in_singles = re.compile(r"single_transformer_blocks\.\d+")
    values = [value for node in bundle.load_model().graph if in_singles.match(node.name) for value in node.inputs]
    lengths = {str(value.shape[1]) for value in values if value and value.shape and len(value.shape) == 3}
    assert "tokens" in lengths
    assert not lengths & {"text_tokens", "image_tokens"}


def test_precision_is_raised_only_in_the_blocks_named(exported):
    bundle = exported("fill with controlnet")
    raised = [
        node.name for node in fused_nodes(bundle.load_model().graph) if node.attributes["precision"].value != "bf16"
    ]
    blocks = ["transformer_blocks.1", "single_transformer_blocks.0"]
    assert raised == [f"{block}.attn/{op}" for block in blocks for op in ("FusedQKNormRope", "FlashAttention")]
    assert bundle.manifest.options.block_precision == dict.fromkeys(blocks, "fp32")


def test_fp16_keeps_a_clamp_in_every_block(exported):
    clamps = [node for node in exported("klein in fp16").load_model().graph if node.op_type == "Clip"]
    assert [[float(bound.const_value.numpy()) for bound in node.inputs[1:]] for node in clamps] == [[-65504, 65504]] * 4


def test_wan_keeps_in_fp32_what_diffusers_does(exported):
    from diffusers import WanTransformer3DModel

    bundle = exported("wan")
    model = WanTransformer3DModel.from_pretrained(bundle.source, torch_dtype=torch.bfloat16)
    theirs = {name for name, weight in model.named_parameters() if weight.dtype == torch.float32}
    weights = bundle.load_model().graph.initializers
    assert {name for name, value in weights.items() if "/" not in name and value.dtype == ir.DataType.FLOAT} == theirs
    assert theirs


def test_chromas_mask_is_added_as_its_pipeline_builds_it_and_hides_if_it_is_bool(exported):
    from diffusers import ChromaPipeline

    class Tokenizer:
        def __call__(self, prompt, max_length, **_):
            mask = (torch.arange(max_length) < 3).long()[None]
            return SimpleNamespace(input_ids=mask, attention_mask=mask)

    class Encoder:
        dtype = torch.bfloat16

        def __call__(self, ids, **_):
            return [torch.zeros(*ids.shape, 48)]

    pipeline = SimpleNamespace(tokenizer=Tokenizer(), text_encoder=Encoder())
    _, mask = ChromaPipeline._get_t5_prompt_embeds(pipeline, "a cat", max_sequence_length=60, device="cpu")
    mask = ChromaPipeline._prepare_attention_mask(pipeline, 1, 4, torch.bfloat16, mask)
    bundle, model = exported("chroma"), seeded("chroma").float()
    assert mask.is_floating_point()

    arguments = example(bundle, Size(32, 32), 1, 60)
    calls = [arguments | {"attention_mask": each} for each in (mask.float(), mask.bool(), None)]
    expected = [model(**call).sample for call in calls]
    for index, call in enumerate(calls):
        errors = [relative_error(run(bundle, call), right) for right in expected]
        assert 2 * errors.pop(index) < min(errors)


def test_chromas_graph_has_no_tensor_of_tokens_by_tokens(exported):
    model = exported("chroma").load_model()
    masks = [node.inputs[3] for node in fused_nodes(model.graph) if len(node.inputs) == 4]
    assert [list(map(str, mask.shape)) for mask in masks] == [["batch", "1", "1", "tokens"]] * 4
    shapes = [list(map(str, value.shape or ())) for node in model.graph for value in node.outputs]
    assert max(shape.count("tokens") for shape in shapes) == 1


@pytest.mark.parametrize(
    ("case", "node", "fault", "first"),
    [
        ("chroma", "single_transformer_blocks.1.attn/FlashAttention", "mask", "single_transformer_blocks.1.attn"),
        ("qwen", "transformer_blocks.1.attn/FlashAttention", "mask", "transformer_blocks.1.attn"),
        ("wan from an image", "blocks.1.attn2#2/FlashAttention", "swap", "blocks.1.attn2#2"),
        ("wan", "blocks.1.attn2/FlashAttention", "swap", "blocks.1.attn2"),
        ("flux2 dev", f"{JOIN}/Concat", "swap", JOIN),
        ("fill with controlnet", f"{JOIN}/Concat", "swap", JOIN),
        ("fill with controlnet", f"{LAST_SUM}/Concat", "swap", LAST_SUM),
    ],
)
def test_compare_names_a_fault_in_what_is_special_to_a_family(exported, tmp_path, case, node, fault, first):
    folder = shutil.copytree(exported(case).path, tmp_path / "bundle")
    model = ir.load(folder / "model.onnx")
    node = [each for each in model.graph if each.name.startswith(node)][-1]
    if fault == "mask":
        node.resize_inputs(3)
    else:
        for index, value in zip((-1, -2), node.inputs[-2:], strict=True):
            node.replace_input_with(len(node.inputs) + index, value)
    ir.save(model, folder / "model.onnx")
    assert trt_attn.compare(folder, backend="ort-cpu", size=64).first_failure == first


def test_a_single_file_gives_the_bundle_of_the_folder(exported, tmp_path):
    tensors = {f"model.diffusion_model.{key}": x for key, x in original_tensors(seeded("wan")).items()}
    save_file(tensors, tmp_path / "wan é.safetensors")
    out = trt_attn.export(tmp_path / "wan é.safetensors", tmp_path / "out")
    for name in ("model.onnx", "model.onnx.data"):
        assert (out / name).read_bytes() == (exported("wan").path / name).read_bytes()
    assert trt_attn.compare(out, backend="ort-cpu", size=32).passed


def test_flux2_dev_at_its_real_shapes_is_56_of_56_fused():
    family = family_for({"_class_name": CONFIGS["flux2"][0]})
    writer = without_weights(family)
    assert count_fusions(writer.graph, {}) == {"FusedQKNormRope": 56, "FlashAttention": 56}
    weights = [value for value in writer.graph.inputs if value.name not in writer.inputs]
    assert round(sum(math.prod(weight.shape) for weight in weights) / 1e9) == 32


@pytest.mark.parametrize(
    ("family", "changes", "options", "message"),
    [
        ("wan", {"image_dim": 8}, {}, "added_kv_proj_dim is None, expected both"),
        ("wan", {"patch_size": (2, 2, 2)}, {}, r"patch_size is \[2, 2, 2\]"),
        ("qwen", {}, {"controlnet": "1"}, "--controlnet is for FLUX.1"),
    ],
)
def test_what_the_graph_cannot_do_is_refused(tmp_path, family, changes, options, message):
    seeded(family, num_layers=1, **changes).save_pretrained(tmp_path / "model")
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.export(tmp_path / "model", tmp_path / "out", **options)
