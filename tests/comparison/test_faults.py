"""`compare` must be able to fail: it names the block with the fault first, blames no other, and says what it is."""

from unittest.mock import Mock

import onnx_ir as ir
import pytest
import torch

from tests.comparison import faults
from tests.comparison.faults import ATTN, BLOCK, change_weight, compare, failures, set_attribute, swap_inputs
from trt_attn import TrtAttnError
from trt_attn.backends.base import Backend
from trt_attn.comparison import remedies
from trt_attn.ops import FlashAttention

pytestmark = pytest.mark.slow


NORM, ATTENTION = (ATTN, "FusedQKNormRope"), (ATTN, "FlashAttention")
QKV = f"{ATTN}.to_q+to_k+to_v.weight"
FAULTS = {
    "swapped norms": (swap_inputs((1, 2)), NORM, "Q and K norm weights are swapped"),
    "swapped text norms": (swap_inputs((6, 7)), NORM, "Q and K norm weights are swapped"),
    "swapped streams": (swap_inputs((0, 5), (1, 6), (2, 7)), NORM, "text and image streams are swapped"),
    "swapped tables": (swap_inputs((3, 4)), NORM, "cos and sin are swapped"),
    "swapped Q and K": (swap_inputs((0, 1), op_type="FlashAttention"), ATTENTION, "Q and K are swapped"),
    "last token of Q": (faults.zero_last_token(f"{ATTN}/FusedQKNormRope", 101), NORM, "lies in token 100 alone"),
    "last token": (faults.zero_last_token(f"{ATTN}/FlashAttention", 101), ATTENTION, "lies in token 100 alone"),
    "wrong rope": (set_attribute("FusedQKNormRope", "rope", "half"), NORM, "RoPE rotates the two halves"),
    "exported with it": (set_attribute("FusedQKNormRope", "rope", "half", True), NORM, "RoPE rotates the two halves"),
    "wrong scale": (set_attribute("FlashAttention", "scale", 0.1), ATTENTION, "scale is 0.1, not 0.0884"),
    "no scale": (set_attribute("FlashAttention", "scale", 1.0, True), ATTENTION, "scale is 1, not 0.0884"),
    "scale off by 2%": (set_attribute("FlashAttention", "scale", 0.0901), ATTENTION, "scale is 0.0901, not 0.0884"),
    "causal": (set_attribute("FlashAttention", "causal", 1), ATTENTION, "attention is causal"),
    "wrong row": (
        change_weight(QKV, lambda w: w[300].neg_()),
        (BLOCK, "weights"),
        f"{ATTN}.to_k.weight, most in row 44",
    ),
    "NaN weight": (change_weight(QKV, lambda w: w[0, :1].fill_(torch.nan)), (BLOCK, "weights"), "not usable"),
    "wrong embedder": (change_weight("x_embedder.weight", lambda w: w[0].zero_()), ("x_embedder", "weights"), "row 0"),
    "standard op": (faults.scale(f"{BLOCK}.ff.net.2/", 1.25), (BLOCK, "block"), "in its standard ONNX ops"),
    "Inf": (faults.scale(f"{BLOCK}.ff.net.2/", torch.inf), (BLOCK, "block"), "NaN or Inf"),
    "head": (faults.scale("norm_out.norm/", 1.25), ("proj_out", "module"), "in its standard ONNX ops"),
}


def assert_named(report, first, remedy):
    assert (report.passed, report.first_failure, failures(report)[0]) == (False, first[0], first)
    assert {layer.stage for layer in report.layers if not layer.passed and layer.view == "isolated"} == {
        first[0].removesuffix(".attn")
    }
    assert remedy in report.remedy


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault(bundle, name):
    plant, first, remedy = FAULTS[name]
    plant(bundle)
    assert_named(compare(bundle), first, remedy)


def test_later_layers_pass_alone_but_show_the_drift(bundle):
    swap_inputs((0, 5), (1, 6), (2, 7))(bundle)
    report = compare(bundle)
    later = [(f"single_transformer_blocks.{index}", "block") for index in (0, 1)]
    assert failures(report, "accumulated") == [(BLOCK, "block"), *later, ("proj_out", "module")]
    assert failures(report, "shipped") == [("", "model")]


def test_a_row_too_small_to_move_the_output_is_still_found(bundle):
    change_weight(f"{BLOCK}.ff.net.0.proj.weight", lambda w: w[7].mul_(1.125))(bundle)
    assert [(layer.path, layer.kind) for layer in compare(bundle).layers if not layer.passed] == [(BLOCK, "weights")]


def test_a_large_residual_stream_hides_nothing(bundle, checkpoint, monkeypatch):
    for name in ("x_embedder.weight", "context_embedder.weight"):
        faults.enlarge(bundle, checkpoint, name, 256)
    assert compare(bundle, source=checkpoint).passed
    faults.scale(f"{BLOCK}.ff.net.2/", 1.25)(bundle)
    assert_named(compare(bundle, source=checkpoint), (BLOCK, "block"), "standard ONNX ops")
    monkeypatch.setattr("trt_attn.comparison.layerwise._small_residual", lambda *_: {})
    assert compare(bundle, source=checkpoint).passed  # PyTorch's own rounding of the stream is larger than the fault.


@pytest.mark.parametrize("stream", ["ff", "ff_context"], ids=["to Inf", "to diffusers' clamp"])
def test_fp16_overflow_fails_although_pytorch_overflows_too(variant, stream):
    bundle, checkpoint = variant("fp16")
    for layer in ("net.0.proj", "net.2"):
        faults.enlarge(bundle, checkpoint, f"transformer_blocks.0.{stream}.{layer}.weight", 512)
    report = compare(bundle, source=checkpoint)
    assert failures(report)[0] == ("transformer_blocks.0", "block")
    assert f"fp16 overflow: transformer_blocks.0.{stream}.net.2 reaches" in report.remedy
    assert "--dtype bf16" in report.remedy
    if stream == "ff":
        assert compare(bundle, source=checkpoint, layers=BLOCK).first_failure == "transformer_blocks.0"


def test_fp16_overflow_in_the_graph_alone(variant):
    bundle, _ = variant("fp16")

    def up_and_down(make, value):
        large = make("Mul", make("Mul", value, make.number(1024)), make.number(1024))
        return make("Div", make("Div", large, make.number(1024)), make.number(1024))

    faults.rewrite(f"{BLOCK}.ff.net.2/", up_and_down)(bundle)
    assert_named(compare(bundle), (BLOCK, "block"), "fp16 overflow")
    assert not compare(bundle, tolerance="1e30x").passed


@pytest.mark.parametrize(
    ("plant", "remedy"),
    [
        (faults.attention_in_16_bits, "precision=fp32 was asked for, but the error"),
        (set_attribute("FlashAttention", "precision", "bf16"), "asked for precision=fp32, but the node"),
        (set_attribute("FlashAttention", "deterministic", 0), "asked for deterministic=1, but the node"),
        (set_attribute("FlashAttention", "precision", "bf16", True), "asked for precision=fp32, but the node"),
        (set_attribute("FlashAttention", "deterministic", 0, True), "asked for deterministic=1, but the node"),
    ],
    ids=["16-bit arithmetic", "16-bit attribute", "lost flag", "lowered by the exporter", "lost by the exporter"],
)
def test_a_broken_promise(variant, plant, remedy):
    bundle, _ = variant("promised")
    plant(bundle)
    assert_named(compare(bundle), ATTENTION, remedy)


def test_sums_in_16_bits_are_called_too_low_a_precision():
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, count, 1, 32, generator=generator).bfloat16() for count in (8, 2048, 2048))
    op = FlashAttention(precision="bf16")
    weights = (q[0, :, 0].float() @ k[0, :, 0].float().T / 32**0.5).softmax(-1)
    out = torch.zeros(8, 32, dtype=torch.bfloat16)
    for keys in torch.arange(2048).split(16):
        out += (weights[:, keys] @ v[0, keys, 0].float()).bfloat16()
    remedy = remedies.for_op(op, BLOCK, [q, k, v], [out[None, :, None]], op.reference([q, k, v]))
    assert f"too low for this length, 2,048 keys. Export with --precision {BLOCK}=fp32" in remedy


def test_a_fault_only_in_the_whole_graph_is_blamed_on_no_layer(shared_bundle, monkeypatch):
    run_whole = Backend.run_whole
    monkeypatch.setattr(
        Backend, "run_whole", lambda *given: [{"sample": x["sample"] * 1.125} for x in run_whole(*given)]
    )
    report = compare(shared_bundle)
    assert [(layer.path, layer.view) for layer in report.layers if not layer.passed] == [("", "shipped")]
    assert "how the runtime fuses the whole" in report.remedy


def test_a_fault_only_in_a_batch_fails_as_shipped_and_is_then_found(bundle):
    faults.scale_by_batch(f"{BLOCK}.ff.net.2/", 1)(bundle)
    report = compare(bundle)
    assert (report.first_failure, "Find the layer with --batch 2" in report.remedy) == ("", True)
    assert compare(bundle, batch=2).first_failure == BLOCK


@pytest.mark.parametrize(
    ("error", "note"),
    [(MemoryError(), "as-shipped view was not run"), (RuntimeError("illegal address"), "It stopped early")],
)
def test_a_late_error_loses_no_finding(bundle, monkeypatch, error, note):
    monkeypatch.setattr(Backend, "run_whole", Mock(side_effect=error))
    swap_inputs((1, 2))(bundle)
    report = compare(bundle)
    assert (report.first_failure, report.complete, note in report.notes[0]) == (ATTN, False, True)


def test_a_block_that_cannot_run_is_named(bundle):
    faults.rewrite(f"{BLOCK}.ff.net.2/", lambda make, value: make("MatMul", value, value))(bundle)
    with pytest.raises(TrtAttnError, match=f"ort-cpu could not run {BLOCK}: .*MatMul"):
        compare(bundle)


def test_an_output_of_the_wrong_shape_fails(bundle):
    def first_token(make, value):
        value.shape = None
        return make("Gather", value, make("Constant", value_ints=[0], dtype=ir.DataType.INT64), axis=1)

    faults.rewrite("x_embedder/", first_token)(bundle)
    assert compare(bundle, layers="x_embedder").first_failure == "x_embedder"
