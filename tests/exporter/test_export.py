import json
import shutil
from types import SimpleNamespace

import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from diffusers.models.transformers import transformer_flux
from safetensors.torch import load_file, save_file

import trt_attn
from tests.seeded_models import seeded_flux
from trt_attn import TrtAttnError
from trt_attn.exporter import transformer
from trt_attn.families import flux1
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.accuracy import relative_error
from trt_attn.ops.nodes import cut, fused_nodes, read_node
from trt_attn.plugins.ort import session
from trt_attn.sizes import Size

pytestmark = pytest.mark.slow


MODULES = [f"{kind}transformer_blocks.{index}.attn" for kind in ("", "single_") for index in (0, 1)]


def test_the_graph_keeps_the_contract(shared_bundle):
    onnx.checker.check_model(shared_bundle / "model.onnx", full_check=True)
    model = ir.load(shared_bundle / "model.onnx")
    assert {value.name: list(map(str, value.shape)) for value in (*model.graph.inputs, *model.graph.outputs)} == {
        "hidden_states": ["batch", "image_tokens", "64"],
        "encoder_hidden_states": ["batch", "text_tokens", "96"],
        "pooled_projections": ["batch", "48"],
        "timestep": ["batch"],
        "img_ids": ["image_tokens", "3"],
        "txt_ids": ["text_tokens", "3"],
        "guidance": ["batch"],
        "sample": ["batch", "image_tokens", "64"],
    }
    values = [*model.graph.initializers.values(), *(value for node in model.graph for value in node.outputs)]
    assert not {None, ir.DataType.DOUBLE} & {value.dtype for value in values}
    assert not model.functions
    assert b"site-packages" not in (shared_bundle / "model.onnx").read_bytes()


def test_each_attention_module_is_one_node_of_each_op_behind_one_matmul(shared_bundle):
    graph = ir.load(shared_bundle / "model.onnx").graph
    nodes = fused_nodes(graph)
    assert [node.name for node in nodes] == [
        f"{path}/{op}" for path in MODULES for op in ("FusedQKNormRope", "FlashAttention")
    ]
    assert all(read_node(node)[0].attributes().keys() <= node.attributes.keys() for node in nodes)
    assert not any(node.op_type in ("Softmax", "Attention") for node in graph)
    assert graph.initializers[f"{MODULES[0]}.to_q+to_k+to_v.weight"].shape == [768, 256]
    fusion = json.loads((shared_bundle / "manifest.json").read_text())["fusion"]
    assert fusion == {"attention_modules": 4, "FusedQKNormRope": 4, "FlashAttention": 4, "left": {}}


@pytest.mark.parametrize(("size", "batch", "text"), [(Size(16, 16), 1, 1), (Size(112, 80), 3, 9), (Size(48, 48), 2, 9)])
def test_batch_and_token_counts_are_dynamic(shared_bundle, size, batch, text):
    model = seeded_flux().float()
    inputs = flux1.Flux1(model.config).example_inputs(size, batch, text, torch.Generator().manual_seed(1))
    inputs = {name: x.bfloat16().float() for name, x in inputs.items()}
    feed = inputs | {name: x.bfloat16() for name, x in inputs.items() if "states" in name or "pooled" in name}
    sample = session.run(session.create_session(ir.load(shared_bundle / "model.onnx"), shared_bundle), feed)["sample"]
    assert relative_error(sample, model(**inputs).sample) < 0.02


def test_without_the_library_the_graph_does_not_load(shared_bundle):
    with pytest.raises(Exception, match="trt_attn:FusedQKNormRope.* is not a registered"):
        onnxruntime.InferenceSession(shared_bundle / "model.onnx", providers=[session.CPU])


def test_rope_tables_match_float64_at_large_positions(shared_bundle):
    ids, bundle = torch.tensor([[0, 255, 511], [1, 4000, 17.5]]), Bundle.open(shared_bundle)
    inputs = bundle.manifest.stages[1].ops[0].inputs
    tables = cut(bundle.load_model(), ["txt_ids", "img_ids"], [inputs["cos"], inputs["sin"]])
    found = session.run(session.create_session(tables, shared_bundle), {"txt_ids": ids[:1], "img_ids": ids[1:]})
    for ours, theirs in zip(found.values(), seeded_flux().pos_embed(ids), strict=True):
        torch.testing.assert_close(ours, theirs[:, ::2], rtol=0, atol=3e-7)


def test_a_module_left_unfused_is_an_error_that_names_it(shared_checkpoint, tmp_path, monkeypatch):
    """A release of diffusers might rotate in a way that the op cannot."""
    rotate = transformer_flux.apply_rotary_emb
    monkeypatch.setattr(
        transformer_flux, "apply_rotary_emb", lambda x, *given, **more: rotate(x.roll(1, -1), *given, **more)
    )
    with pytest.raises(TrtAttnError, match=r"transformer_blocks.0.attn did not become FusedQKNormRope"):
        trt_attn.export(shared_checkpoint, tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_pipeline_folder_gives_the_same_bytes_from_one_trace_of_each_kind(
    checkpoint, shared_bundle, tmp_path, monkeypatch
):
    traced, attend = [], transformer_flux.dispatch_attention_fn
    monkeypatch.setattr(transformer_flux, "dispatch_attention_fn", lambda *a, **k: traced.append(a) or attend(*a, **k))
    (pipeline := tmp_path / "modèle 1").mkdir()
    shutil.move(checkpoint, pipeline / "transformer")
    out = trt_attn.export(pipeline, tmp_path / "sortie é", dtype="bfloat16")
    assert len(traced) == 2  # of four blocks
    for name in ("model.onnx", "model.onnx.data"):
        assert (out / name).read_bytes() == (shared_bundle / name).read_bytes()


def test_a_full_disk_is_found_before_the_work(shared_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    monkeypatch.setattr(transformer, "trace", None)
    with pytest.raises(TrtAttnError, match="The bundle needs .* GB free"):
        trt_attn.export(shared_checkpoint, tmp_path / "out")


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[0]


def edit_config(**changes):
    def edit(folder):
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return edit


def edit_tensor(change, name="transformer_blocks.0.attn.to_v.weight"):
    def edit(folder):
        file = folder / json.loads(next(folder.glob("*.index.json")).read_text())["weight_map"][name]
        tensors = {key: value.clone() for key, value in load_file(file).items()}
        save_file(tensors | {name: change(tensors[name])}, file)

    return edit


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (shutil.rmtree, {}, "does not exist"),
        (lambda folder: (folder / "config.json").unlink(), {}, "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), {}, "not valid JSON"),
        (lambda folder: shard(folder).unlink(), {}, r"00001-of-\d+.safetensors is missing"),
        (lambda folder: shard(folder).write_bytes(shard(folder).read_bytes()[:-9]), {}, "is truncated"),
        (lambda folder: shard(folder).write_bytes(b""), {}, "is truncated"),
        (
            edit_config(_class_name="UNet2DConditionModel"),
            {},
            "UNet2DConditionModel, expected .*FluxTransformer2DModel",
        ),
        (edit_config(num_layers=3), {}, "has no tensor transformer_blocks.2"),
        (edit_config(num_layers=1), {}, "tensors that the model lacks"),
        (edit_config(num_layers="two"), {}, "config.json"),
        (edit_config(in_channels=16), {}, r"has shape \[256, 64\], expected \[256, 16\]"),
        (edit_config(axes_dims_rope=[16, 56]), {}, "add up to 128"),
        (edit_tensor(torch.Tensor.float), {}, "mixes dtypes.*to_v.weight is fp32.*--dtype"),
        (edit_tensor(lambda x: x * torch.nan), {}, "to_v.weight .* holds NaN or Inf"),
        (edit_tensor(lambda x: x * 1e9), {"dtype": "fp16"}, "to_v.weight reaches .* overflows fp16"),
        (edit_config(num_single_layers=10**9), {}, "num_single_layers is 1000000000, expected .* up to 256"),
        (edit_config(num_attention_heads=10**9), {}, "diffusers rejects .*config.json"),
        (
            None,
            {"precision": "double_blocks.1=fp32"},
            "matches no block. The blocks are transformer_blocks.0 to single",
        ),
        (None, {"precision": {"transformer_blocks.1": "fp16"}}, "precision fp16 does not suit bf16"),
        (None, {"controlnet": "many"}, "Cannot read --controlnet 'many'"),
        (None, {"controlnet": "3,0"}, "3 residuals for 2 transformer_blocks"),
        (None, {"dynamic_shapes": {}}, "dynamic_shapes is only for a module"),
        (None, {"dtype": "int8"}, "Unknown dtype 'int8'"),
        (None, {"precision": "tf32"}, "Unknown precision 'tf32'"),
        (None, {"precision": "fp16"}, "precision fp16 does not suit bf16"),
        (None, {"portable": True, "deterministic": True}, "deterministic=1, which standard ONNX cannot promise"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(checkpoint, tmp_path, damage, options, message):
    if damage:
        damage(checkpoint)
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.export(checkpoint, tmp_path / "out", **options)
    assert {path.name for path in tmp_path.iterdir()} <= {"checkpoint"}
