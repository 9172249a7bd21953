import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import trt_attn
from trt_attn import TrtAttnError
from trt_attn.exporter.options import checked_options, op_attributes
from trt_attn.formats.bundle import Bundle
from trt_attn.ops.accuracy import FP32_ERROR, relative_error
from trt_attn.ops.nodes import fused_nodes, read_node
from trt_attn.plugins.cuda import device
from trt_attn.plugins.ort import session

pytestmark = pytest.mark.slow


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def qkv():
    return tuple(randn(3, 2, 4, 9, 32))


def test_dinov2_with_its_trained_weights(tmp_path):
    from transformers import AutoModel

    model, pixels = AutoModel.from_pretrained("facebook/dinov2-small").eval(), randn(1, 3, 224, 224)
    out = trt_attn.export(model, {"pixel_values": pixels}, tmp_path / "dino")
    assert Bundle.open(out).manifest.fusion == {
        "attention_modules": 12,
        "FusedQKNormRope": 0,
        "FlashAttention": 12,
        "left": {},
    }
    assert trt_attn.compare(out).passed
    pixels = pixels.flip(2)
    plain, exact = model(pixels).to_tuple(), model.double()(pixels.double()).to_tuple()
    for ours, theirs, wide in zip(trt_attn.load(out)(pixels).to_tuple(), plain, exact, strict=True):
        assert relative_error(ours, wide) < max(FP32_ERROR, 3 * relative_error(theirs, wide))


def test_every_form_of_call_is_fused_or_reported(tmp_path, caplog):
    def forms(q, k, v):
        visible = k[:, :1, None, :, 0] > -0.5
        return (
            sdpa(q, k, v, visible),
            sdpa(q, k, v, attn_mask=q[0, 0, :, :9], scale=0.3),
            sdpa(q[:, :, :5], k, v, is_causal=True),
            sdpa(q, k[:, :2], v[:, :2], enable_gqa=True),
            sdpa(q[:, :1], k[:1], v[:1, :1]),
            sdpa(q[0], k[0], v[0]),
            sdpa(q[0, 0], k[0, 0], v[0, 0]),
            sdpa(q, k, v[..., :16], visible),
            sdpa(q[None], k[None], v[None], is_causal=True),
            sdpa(q.double(), k.double(), v.double()),
            sdpa(q, k, v, scale=0.0),
        )

    q, k, v = qkv()
    out = trt_attn.export(Calls(forms), (q, k, v), tmp_path / "out")
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    fusion = Bundle.open(out).manifest.fusion
    assert (fusion["attention_modules"], fusion["FlashAttention"]) == (11, 7)
    reasons = ["16 wide", "5 dimensions", "float64", "scale is 0"]
    for (name, reason), expected in zip(fusion["left"].items(), reasons, strict=True):
        assert expected in reason
        assert f"Left the attention in {name} unfused: {reason}." in caplog.text
    torch.testing.assert_close(trt_attn.load(out)(q, k, v), forms(q, k, v))


def test_q_and_k_are_cast_to_vs_dtype_and_the_options_reach_the_node(tmp_path):
    q, k, v = (x.bfloat16() for x in qkv())
    module = Calls(lambda q, k, v: sdpa(q.float() * 1.1, k.float(), v))
    out = trt_attn.export(module, (q, k, v), output=tmp_path / "out", precision="fp32", deterministic=True)
    op, specs = read_node(*fused_nodes(Bundle.open(out).load_model().graph))
    assert (op.precision, op.deterministic, {spec.dtype for spec in specs}) == ("fp32", 1, {"bf16"})
    exact = sdpa((q.float() * 1.1).bfloat16().double(), k.double(), v.double())
    assert (trt_attn.load(out)(q, k, v) == exact.bfloat16()).float().mean() > 0.99


def test_an_op_is_held_to_the_precision_of_the_module_around_it():
    """A family records it by block, and a text encoder by attention module."""
    options = checked_options("bf16", "layers.1=fp32,layers.2.attn=fp32", False, False, ["layers.1", "layers.2.attn"])
    paths = ["layers.1.attn", "layers.2.attn", "layers.2.cross", "layers.10.attn"]
    assert [op_attributes(options, path)["precision"] for path in paths] == ["fp32", "fp32", "bf16", "bf16"]


def test_a_modules_bundle_is_portable_and_builds(tmp_path, monkeypatch):
    monkeypatch.setattr(device, "gpus", tuple)
    q, k, v = (x.half() for x in qkv())
    dynamic = [{0: "batch"}] * 3
    out = trt_attn.export(Calls(sdpa), (q, k, v), tmp_path / "out", portable=True, dynamic_shapes=dynamic)
    plain = onnxruntime.InferenceSession(out / "model.onnx", providers=[session.CPU])
    (ours,) = session.run(plain, {"q": q[:1], "k": k[:1], "v": v[:1]}).values()
    assert relative_error(ours, sdpa(q.double(), k.double(), v.double())[:1]) < 1e-3
    assert trt_attn.build(out).stat().st_size
    assert trt_attn.compare(out).passed


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (sdpa, {"dtype": "fp16"}, "dtype is only for a checkpoint"),
        (sdpa, {"precision": "bf16"}, "precision bf16 does not suit fp32"),
        (sdpa, {"precision": "tf32"}, "Unknown precision 'tf32'"),
        (lambda q, k, v: q if q.sum() > 0 else k, {}, "Cannot export Calls .*branches on a tensor's values"),
        (lambda q, k, v: sdpa(q, k, v, dropout_p=0.5), {}, "attention in Calls has dropout 0.5.*Call eval"),
        (lambda q, k, v: nn.functional.dropout(q, 0.5), {}, "in training mode, and has dropout.*Call eval"),
        (lambda q, k, v: q.mul_(1) + k, {}, "A call of the module changes q, which a call of a bundle cannot"),
        (lambda q, k, v: q[(k[0, 0, 0] * 99).long()], {}, r"fails on the example \(index .* out of bounds"),
    ],
)
def test_refusals_leave_nothing(tmp_path, function, options, message):
    with pytest.raises(TrtAttnError, match=message):
        trt_attn.export(Calls(function), qkv(), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_a_precision_for_a_module_without_attention_is_refused(tmp_path):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0).bfloat16()
    with pytest.raises(trt_attn.TrtAttnError, match="Only modules with fused attention.*self_attn"):
        trt_attn.export(
            layer, torch.ones(3, 2, 16, dtype=torch.bfloat16), tmp_path / "out", precision={"linear1": "fp32"}
        )
