import json
import shutil
import threading

import onnx_ir as ir
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.comparison import faults
from tests.comparison.faults import ATTN, BLOCK, compare, failures
from trt_attn import TrtAttnError
from trt_attn.comparison.tolerances import Tolerance, Tolerances, chosen_layers
from trt_attn.exporter import pytorch_model
from trt_attn.ops import FlashAttention
from trt_attn.plugins.cuda import device

pytestmark = pytest.mark.slow


BLOCKS = [f"{kind}transformer_blocks.{index}" for kind in ("", "single_") for index in (0, 1)]


def test_a_clean_bundle_passes_in_all_three_views(shared_bundle):
    report = compare(shared_bundle)
    assert (report.passed, report.complete, report.first_failure, report.remedy) == (True, True, None, None)

    def checks(view):
        return [(layer.path, layer.kind) for layer in report.layers if layer.view == view]

    embedders = ("x_embedder", "time_text_embed", "context_embedder")
    per_block = [("", "weights"), (".attn", "FusedQKNormRope"), (".attn", "FlashAttention"), ("", "block")]
    assert checks("isolated") == [
        *((path, kind) for path in embedders for kind in ("weights", "module")),
        ("pos_embed", "module"),
        *((block + suffix, kind) for block in BLOCKS[:2] for suffix, kind in per_block),
        (f"before.{BLOCKS[2]}", "glue"),
        *((block + suffix, kind) for block in BLOCKS[2:] for suffix, kind in per_block),
        ("proj_out", "weights"),
        ("proj_out", "module"),
    ]
    assert checks("accumulated") == [*((block, "block") for block in BLOCKS), ("proj_out", "module")]
    assert checks("shipped") == [("", "model")]
    assert report.layers[-2].value == pytest.approx(report.layers[-1].value, rel=0.2)


@pytest.mark.parametrize("name", ["fp16", "promised", "portable"])
def test_other_options_pass(variant, name):
    bundle, _ = variant(name)
    for seed, size in enumerate(("16", "96x64", "32x80")):
        assert [layer for layer in compare(bundle, seed=seed, size=size).layers if not layer.passed] == []
    graph = ir.load(bundle / "model.onnx").graph
    if name == "portable":
        assert onnxruntime.InferenceSession(bundle / "model.onnx", providers=["CPUExecutionProvider"]).get_outputs()
    elif name == "fp16":
        assert sum(node.op_type == "Clip" for node in graph) == 1  # diffusers' clamp; the last block's text is unused
        assert "guidance" not in [value.name for value in graph.inputs]
    else:
        ours = [node.attributes for node in graph if node.domain]
        assert [(each["precision"].value, each["deterministic"].value) for each in ours] == [("fp32", 1)] * 4


def test_chosen_layers_get_the_same_inputs_and_nothing_else_runs(shared_bundle, monkeypatch):
    everything, loaded, load = compare(shared_bundle), [], pytorch_model.StreamedModel.loaded
    monkeypatch.setattr(
        pytorch_model.StreamedModel,
        "loaded",
        lambda self, path: (loaded.append((path, self.dtype)), load(self, path))[1],
    )
    threads = threading.active_count()
    report = compare(shared_bundle, layers=ATTN)
    isolated = [layer for layer in everything.layers if (layer.stage, layer.view) == (BLOCK, "isolated")]
    assert report.layers[:-1] == isolated
    assert loaded == [(BLOCKS[0], torch.bfloat16), (BLOCK, torch.float32), (BLOCK, torch.bfloat16)]
    assert (report.passed, report.complete, threading.active_count()) == (True, False, threads)
    assert "as-shipped view was not run" in report.summary()


def test_only_one_block_is_in_memory_at_a_time(shared_bundle, monkeypatch):
    models, counts, start, call = [], [], pytorch_model.StreamedModel.__init__, pytorch_model.StreamedModel.call
    monkeypatch.setattr(
        pytorch_model.StreamedModel, "__init__", lambda self, *a: (start(self, *a), models.append(self))[0]
    )

    def counting(self, block, arguments):
        counts.append(sum(not next(each.parameters()).is_meta for model in models for each in model.blocks.values()))
        return call(self, block, arguments)

    monkeypatch.setattr(pytorch_model.StreamedModel, "call", counting)
    compare(shared_bundle)
    assert set(counts) == {1}


def test_the_tolerance_can_be_overridden_for_all_layers_or_some(bundle):
    faults.scale(f"{BLOCK}.ff.net.2/", 1.25)(bundle)
    for tolerance, passed in {"50x": True, 0.2: True, f"{BLOCK}=20%": True, f"0.2,{BLOCK}=4x": False}.items():
        report = compare(bundle, layers=BLOCK, tolerance=tolerance)
        assert (report.passed, report.notes[0]) == (
            passed,
            f"The limits are not the defaults: --tolerance {tolerance}.",
        )
    assert compare(bundle, tolerance=f"{BLOCK}=50x").passed  # What comes later inherits that error.
    assert failures(compare(bundle, layers=BLOCKS[0], tolerance="0.1x")) == [
        (f"{BLOCKS[0]}.attn", "FlashAttention"),
        (BLOCKS[0], "block"),
    ]


@given(st.integers(0, 2**31), st.sampled_from([torch.nan, torch.inf, -torch.inf]), st.booleans(), st.booleans())
def test_nan_or_inf_fails_any_tolerance_even_where_pytorch_has_it(seed, poison, added, in_pytorch):
    exact, given = torch.randn(2, 1, 5, 8, generator=torch.Generator().manual_seed(seed))
    actual = exact.half()
    actual.view(-1)[seed % 40] = poison
    for tolerance in (Tolerance(), Tolerance(times=1e300), Tolerance(fixed=1e300)):
        check = tolerance.layer(exact, actual if in_pytorch else exact.half(), given=given if added else None)
        assert check(exact.half())
        assert not check(actual)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_one_wrong_token_of_a_large_image_fails(precision):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, count, 1, 8, generator=generator).bfloat16() for count in (16896, 64, 64))
    op, given = FlashAttention(precision=precision), q[:, :, 0]
    (exact,) = op.reference([q, k, v])
    stream = given + exact[:, :, 0]
    (of_op,), of_block = (
        Tolerance().op(op, [q, k, v], [exact]),
        Tolerance().layer(stream, stream.bfloat16(), given=given),
    )
    for check, right, wrong in ((of_op, exact, exact * 0.8), (of_block, stream, given)):
        actual = right.bfloat16()
        assert check(actual)
        actual[:, -1] = wrong[:, -1]
        assert (bool(verdict := check(actual)), verdict.measure) == (False, "token")


def test_a_few_huge_tokens_hide_no_others():
    given, added = torch.randn(2, 1, 64, 32, generator=torch.Generator().manual_seed(0))
    added[:, 0] *= 1e4
    exact, wrong = given + added, given + added * torch.tensor([1.0] + [1.1] * 63)[:, None]
    assert not Tolerance().layer(exact, exact.bfloat16(), given=given)(wrong.bfloat16())


@given(st.text("0123456789.ex%=*,- abn", max_size=8))
def test_any_tolerance_is_read_or_refused(text):
    try:
        tolerance = Tolerances(text, ["a", "b.1"])["a"]
    except TrtAttnError as error:
        assert "--tolerance" in str(error)
    else:
        assert 0 < tolerance.limit(1) < torch.inf


def test_a_pattern_names_whole_blocks():
    paths = ["x_embedder", "blocks.1", "blocks.1.controlnet", "blocks.10", "single_blocks.1"]
    assert chosen_layers("blocks.1", paths) == {"blocks.1", "blocks.1.controlnet"}
    assert chosen_layers("blocks.10.ff.net.2", paths) == {"blocks.10"}
    assert chosen_layers("blocks.1.controlnet", paths) == {"blocks.1.controlnet"}
    assert chosen_layers(["blocks.10.attn2, x_*", "single_blocks"], paths) == {paths[0], *paths[3:]}


def test_a_moved_checkpoint_is_asked_for(bundle, checkpoint):
    manifest = json.loads((bundle / "manifest.json").read_text())
    manifest["source"]["path"] = "/no/such/folder"
    (bundle / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(TrtAttnError, match="no longer at /no/such/folder.*--source"):
        compare(bundle)
    assert compare(shutil.move(bundle, bundle.with_name("moved")), source=checkpoint).passed


def test_a_model_too_large_for_memory_is_reported_as_not_run(shared_bundle, monkeypatch):
    monkeypatch.setattr("trt_attn.backends.memory.available_memory", lambda: 0)
    report = compare(shared_bundle)
    assert (report.layers[-1].path, report.layers[-1].view) == ("proj_out", "accumulated")
    assert "The as-shipped view was not run: it needs about" in report.notes[0]
    assert (report.passed, report.complete) == (True, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "100x96"}, "cannot patch 100x96"),
        ({"backend": "openvino"}, "Unknown backend 'openvino'"),
        ({"backend": "tensorrt"}, "Cannot use tensorrt: no NVIDIA GPU"),
        ({"backend": "ort-cuda"}, "Cannot use ort-cuda: no NVIDIA GPU"),
        ({"layers": "transformer_blocks.2"}, "matches no layer.*single_transformer_blocks.N"),
        ({"layers": ""}, "--layers is empty"),
        ({"tolerance": "-1"}, "Cannot read --tolerance '-1'"),
        ({"tolerance": 5}, "would allow an error of 500%. For a multiple, write 5x"),
        ({"batch": 0}, "--batch is 0"),
        ({"tolerance": "nan"}, "Cannot read --tolerance"),
        ({"tolerance": "blocks=2x"}, "--tolerance blocks matches no layer"),
        ({"json": "bundle/manifest.json"}, "part of the bundle"),
        ({"html": "bundle/model.onnx/x"}, "Cannot write"),
        ({"json": "bundle"}, "is a folder"),
        ({"json": "a.json", "save_inputs": "./a.json"}, "--json and --save-inputs both name"),
        ({"size": None, "inputs": "a", "html": "a"}, "--inputs and --html both name"),
        ({"save_outputs": "outputs"}, "ends in .json"),
        ({"save_outputs": "a.json", "layers": BLOCK}, "Leave out --layers"),
        ({"inputs": "a"}, "--size is for seeded inputs"),
    ],
)
def test_bad_input_is_refused_before_the_work(bundle, monkeypatch, options, message):
    monkeypatch.setattr(device, "gpus", tuple)
    monkeypatch.setattr("trt_attn.comparison.one_graph.LayerwiseComparison", None)
    monkeypatch.chdir(bundle.parent)
    with pytest.raises(TrtAttnError, match=message):
        compare(bundle, **options)
