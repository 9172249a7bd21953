"""Cases for the backward pass, and their judge: PyTorch's autograd through its own ops."""

import torch
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from tests.cases import attention, rope
from trt_attn.ops import FlashAttention
from trt_attn.ops.accuracy import TIMES_PYTORCH, relative_error
from trt_attn.ops.backward import FlashAttentionBackward
from trt_attn.ops.contract import Spec
from trt_attn.ops.split_lse import with_lse
from trt_attn.ops.torch_ops import call
from trt_attn.plugins import pytorch  # noqa: F401 (it attaches the kernels)

ATTENTION_GRADIENT_CASES = [
    attention(dim=128, queries=130, keys=131, skewed=True),
    attention("fp16", batch=2, heads=4, kv_heads=2, queries=70, keys=33, scale=-0.2),
    # With 20 queries a few rows decide the error, and its ratio to PyTorch's swings from 0.3 to 2.5 with the seed.
    attention("fp32", dim=128, queries=70, keys=101, skewed=True),
    attention(queries=200, keys=270, heads=2, kv_heads=1, causal=1),
    attention("fp32", dim=40, queries=70, keys=35, causal=1, mask=("fp32", (70, 35))),
    attention(dim=256, deterministic=1),
    attention("fp32", dim=256, queries=17, keys=19),
    attention("fp16", dim=152, queries=17, keys=19),
    attention(dim=128, precision="fp32", skewed=True),
    attention("fp16", dim=24, precision="fp32"),
    attention(heads=2, kv_heads=1, keys=70, mask=("bool", (2, 33, 70))),
    attention(batch=2, mask=("bool", (2, 1, 1, 47))),
    attention("fp16", mask=("fp16", (33, 47))),
]
ROPE_GRADIENT_CASES = [
    rope(text=3, tokens=19, skewed=True),
    rope("fp32", heads=10, kv_heads=2, dim=72, extra=2, rope="half", eps=1e-2),
    rope("fp16", norm="across_heads", heads=12, kv_heads=3, dim=64, tokens=18, weights="fp32"),
    rope(heads=1, dim=256, extra=3),
    rope(rope="half", rotated=96, text=2, tokens=17, tables=(2, 1)),
    rope("fp32", norm="across_heads", dim=40, rotated=16, text=2, tables=(1, 3)),
    rope("fp16", rope="none", heads=2, kv_heads=1, dim=64, text=2),
]
GRADIENT_CASES = ATTENTION_GRADIENT_CASES + ROPE_GRADIENT_CASES


def backward_node(case):
    """The backward op of a case of attention, and its inputs."""
    q, k, v, *masks = case.specs
    rows = Spec("fp32", (q.shape[0], q.shape[2], q.shape[1]))
    _, lse = with_lse(case.op, *masks).outputs(case.specs)
    return FlashAttentionBackward(**case.op.attributes()), (q, k, v, q, lse, rows, *masks)


def backward_problem(case):
    op = backward_node(case)[0]
    return op, op.inputs_for(case.inputs(), incoming(case)[0])


def incoming(case):
    generator, dtype = torch.Generator().manual_seed(5), case.inputs()[0].dtype
    return [torch.randn(spec.shape, generator=generator).to(dtype) for spec in case.op.outputs(case.specs)]


def gradients(case, device="cpu", forward=call, dtype=None):
    """Those of every input that has one. With `dtype`, the inputs are first cast to that."""

    def moved(x):
        return x.to(device, dtype if dtype and x.is_floating_point() else x.dtype)

    inputs = list(map(moved, case.inputs()))
    leaves = [x.requires_grad_() for x in inputs[:3] + inputs[5:]]
    found = torch.autograd.grad(forward(case.op, inputs), leaves, list(map(moved, incoming(case))))
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in leaves]
    return [x.cpu() for x in found]


def in_pytorch(op, inputs):
    return _pytorch_attention(op, *inputs) if isinstance(op, FlashAttention) else _pytorch_norm_rope(op, *inputs)


def _pytorch_attention(op, q, k, v, mask=None):
    if mask is not None and op.causal:
        past = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril()
        mask = mask & past if mask.dtype == torch.bool else mask.masked_fill(~past, -torch.inf)
    if mask is not None:
        mask = mask.expand(len(q), q.shape[2], q.shape[1], k.shape[1])
    options = {"is_causal": bool(op.causal) and mask is None, "scale": op.scale or None, "enable_gqa": True}
    return [scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, **options).transpose(1, 2)]


def _pytorch_norm_rope(op, qkv, q_weight, k_weight, cos, sin, *text):
    """As diffusers does it: the norm in the inputs' dtype, and the rotation in fp32."""

    def stream(packed, *weights):
        *qk, v = packed[..., : op.width].split([heads * op.head_dim for heads in op.head_counts], -1)
        groups = [(x.unflatten(-1, (-1, len(w))), w.to(x.dtype)) for x, w in zip(qk, weights, strict=True)]
        qk = [rms_norm(x, w.shape, w, op.eps).flatten(2) for x, w in groups]
        return [x.unflatten(-1, (-1, op.head_dim)) for x in (*qk, v)]

    def rotated(x):
        if op.rope == "none":
            return x
        x, rest = x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :]
        angles = torch.complex(cos, sin) if cos.ndim == 4 else torch.complex(cos, sin)[:, None]
        pairs = x.unflatten(-1, (2, -1)).mT if op.rope == "half" else x.unflatten(-1, (-1, 2))
        turned = torch.view_as_complex(pairs.to(cos.dtype).contiguous()) * angles
        pairs = torch.view_as_real(turned)
        return torch.cat([(pairs.mT if op.rope == "half" else pairs).flatten(-2).to(x.dtype), rest], -1)

    streams = [stream(*text)] if text else []
    q, k, v = (torch.cat(parts, 1) for parts in zip(*streams, stream(qkv, q_weight, k_weight), strict=True))
    return [rotated(q), rotated(k), v]


def errors(case, found, device="cpu"):
    """For each gradient, its error against float64, PyTorch's, and that of rounding the exact one."""
    exact, theirs = (gradients(case, device, in_pytorch, dtype) for dtype in (torch.float64, None))
    return [
        [relative_error(x, right) for x in (ours, peer, right.to(ours.dtype))]
        for ours, peer, right in zip(found, theirs, exact, strict=True)
    ]


def assert_gradients_correct(case, found, device="cpu", floor=0):
    for ours, theirs, rounding in errors(case, found, device):
        limit = 1.1 * rounding if case.op.precision == "fp32" else TIMES_PYTORCH * theirs
        assert ours <= max(limit, floor)
