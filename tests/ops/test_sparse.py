"""The definition of sparse attention, against PyTorch's own attention, and `flash_attention(..., sparsity=T)`."""

import re

import pytest
import torch

from tests.cases import BAD_SPARSE_CASES, assert_correct, attention, sparse
from trt_attn import TrtAttnError, flash_attention
from trt_attn.ops import SparseAttention
from trt_attn.ops.lowering import lower
from trt_attn.ops.nodes import single_node_model


def test_it_is_dense_attention_with_each_skipped_key_replaced_by_its_blocks_mean():
    case = sparse(attention("fp32", queries=900, keys=900, dim=8), 0.5, (897, 900))
    q, k, v, _ = inputs = case.inputs()
    (out,), skipped = case.op.reference(inputs), case.op.skipped_blocks(inputs)[0, 0]
    assert skipped.sum(1).tolist() == [4, 4, 4, 4, 4, 4, 4, 0]  # The last tile holds text.
    for tile, blocks in enumerate(skipped):
        keys, values = k[0, :, 0].double(), v[0, :, 0].double()
        rows = q[0, 128 * tile : 128 * (tile + 1), 0].double()
        scores = torch.stack([block.mean(0) @ rows.mean(0) for block in keys.split(128)])
        free = ~blocks & ((torch.arange(8) - tile).abs() > 1) & (torch.arange(8) < 7)
        assert not blocks[[max(0, tile - 1), tile, min(7, tile + 1), 7]].any()
        assert not (blocks.any() and free.any()) or scores[blocks].max() < scores[free].min()
        for x in (keys, values):
            for block, is_skipped in zip(x.split(128), blocks, strict=True):
                block[:] = block.mean(0) if is_skipped else block
        expected = torch.nn.functional.scaled_dot_product_attention(rows, keys, values)
        torch.testing.assert_close(out[0, 128 * tile : 128 * (tile + 1), 0], expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("share", [0.25, 0.75, 0.9])
def test_about_that_share_is_skipped(share):
    case = sparse(attention(queries=8192, keys=8192, dim=8), share)
    assert case.op.skipped_share(case.inputs()) == pytest.approx(share, abs=1 / 64)


def test_the_function_takes_a_number_or_a_tensor():
    case = sparse(attention(queries=20, keys=900, mask=("bool", (900,))), 0.5, (400, 410))
    q, k, v, _, mask = inputs = case.inputs()
    compiled = torch.compile(flash_attention, backend="aot_eager", fullgraph=True)
    for function, sparsity in ((flash_attention, 0.5), (compiled, torch.tensor(0.5))):
        assert_correct(case.op, inputs, [function(q, k, v, mask, sparsity=sparsity, text_keys=(400, 410))])
    assert torch.equal(
        compiled(q, k, v, mask, sparsity=torch.tensor(0.0), text_keys=(400, 410)), flash_attention(q, k, v, mask)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"sparsity": value}, "at least 0 and less than 1") for value in (-0.1, 1, 75, float("nan"), "0.5", True)),
        ({"sparsity": torch.zeros(2)}, "pass one number"),
        ({"sparsity": 0.5, "text_keys": (5, 2)}, "text_keys is (5, 2)"),
        ({"sparsity": 0.5, "text_keys": 5}, "text_keys is 5"),
        ({"sparsity": 0.5, "causal": True}, "cannot be causal"),
        ({"sparsity": 0.5, "mask": torch.ones(33, 47, dtype=torch.bool)}, "one for all heads and queries"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(TrtAttnError, match=re.escape(message)):
        flash_attention(*attention().inputs(), **options)


@pytest.mark.parametrize(
    ("options", "message"), [({"sparsity": 0.5}, "train without sparsity"), ({"precision": "int8"}, "precision=int8")]
)
def test_a_gradient_is_refused(options, message):
    q, k, v = attention().inputs()
    with pytest.raises(TrtAttnError, match=message):
        flash_attention(q.requires_grad_(), k, v, **options).sum().backward()


@pytest.mark.parametrize(("node", "message"), BAD_SPARSE_CASES)
def test_a_bad_node_is_refused_as_the_library_refuses_it(node, message):
    _, attributes, specs = node
    with pytest.raises(TrtAttnError, match=re.escape(message)):
        SparseAttention(**attributes).checked(specs)


def test_lowering_is_refused():
    case = sparse(attention())
    with pytest.raises(TrtAttnError, match="asks for sparse attention"):
        lower(single_node_model(case.op, case.specs))
