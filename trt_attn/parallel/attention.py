"""`ring_attention`: its arguments, their checks and the layouts."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trt_attn.errors import InputError, one_of
from trt_attn.ops import FlashAttention, dtypes, torch_ops
from trt_attn.parallel.digests import mask_digest
from trt_attn.parallel.peers import CallInfo, Peers, summary
from trt_attn.parallel.ring import Ring, needs_gradient
from trt_attn.parallel.schedule import ORDERS, check_head_ranks, schedule_for
from trt_attn.parallel.split import check_order, sequence_lengths
from trt_attn.plugins.pytorch import check_covered

# The views to `bshd` and back.
_LAYOUTS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "bshd": (lambda x: x, lambda x: x),
    "sbhd": (lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1)),
    "thd": (lambda x: x[None], lambda x: x[0]),
}


@torch.compiler.disable
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Any = None,
    layout: str = "bshd",
    cu_seqlens: Tensor | Sequence[int] | None = None,
    cu_seqlens_k: Tensor | Sequence[int] | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool | int = False,
    order: str = "contiguous",
    head_ranks: int = 1,
    precision: str | None = None,
    deterministic: bool | int = False,
) -> Tensor:
    """Attention of this rank's queries over the keys and values of all ranks. Returns a tensor shaped like `q`.

    Every rank of `group`, by default the world, calls it with its own slice of the sequence, of any length. `order`
    says how the slices fit together; `Split` makes them. With `layout="thd"`, `cu_seqlens` bounds this rank's slice
    of each packed sequence. `mask` covers the whole sequence, and is the same on all ranks. Each `head_ranks`
    neighbouring ranks trade tokens for heads, all to all (Ulysses), and the ring runs between those groups.

    `q`, `k` and `v` get gradients. Every rank must then run the backward pass, in the same order of calls.
    """
    peers = Peers(group)
    q, k, v = torch_ops.alike_under_autocast((q, k, v), precision)
    make_op = partial(
        FlashAttention,
        scale=0.0 if scale is None else scale,
        causal=causal,
        precision=precision,
        deterministic=deterministic,
    )

    def describe() -> tuple[CallInfo, Any]:
        one_of("layout", layout, list(_LAYOUTS))
        one_of("order", order, ORDERS)
        check_head_ranks(head_ranks, peers.size)
        _check_tensors(layout, {"q": q, "k": k, "v": v} | ({} if mask is None else {"mask": mask}))
        peers.check_device(q.device)
        specs = [dtypes.spec_of(_LAYOUTS[layout][0](x)) for x in (q, k, v)]
        op = make_op().checked(specs)
        if q.is_cuda:  # A rank without queries launches nothing, and so would not notice a missing kernel.
            check_covered(op, specs, q.get_device())
        batch, queries, heads, head_dim = specs[0].shape
        _, keys, kv_heads, _ = specs[1].shape
        if layout == "thd":
            lengths = _packed_lengths(queries, keys, cu_seqlens, cu_seqlens_k, mask)
        elif cu_seqlens is not None or cu_seqlens_k is not None:
            raise InputError(f"cu_seqlens is for packed sequences, but layout is {layout}; pass layout='thd'.")
        else:
            lengths = [queries], [keys]
        if op.causal and lengths[0] != lengths[1]:
            raise InputError(
                f"causal needs Q and K cut alike, but they have {lengths[0]} and {lengths[1]} tokens here."
            )
        if op.causal or mask is not None:  # Otherwise the order of the tokens changes nothing.
            check_order(peers, order, "q", q, lengths[0])
            check_order(peers, order, "k", k, lengths[1])
        sizes = {"the batch size": batch, "the number of sequences": len(lengths[0])}
        sizes |= {"heads": heads, "K/V heads": kv_heads, "the head size": head_dim}
        options = {"layout": layout, "order": order, "head_ranks": int(head_ranks), **op.attributes()}
        tensors = {"dtype": specs[0].dtype, "device": q.device.type, "mask": None if mask is None else summary(mask)}
        options["the checksum of the mask's values"] = None if mask is None else mask_digest(mask)
        options["whether q, k or v requires a gradient"] = needs_gradient([q, k, v])
        return tensors | options | sizes, lengths

    by_rank = peers.agree("ring_attention", q, describe)
    q_lengths, k_lengths = (tuple(tuple(rank_lengths[side]) for rank_lengths in by_rank) for side in (0, 1))
    to_bshd, back = _LAYOUTS[layout]
    q, k, v = map(to_bshd, (q, k, v))
    schedule = schedule_for(peers.rank, int(head_ranks), q_lengths, k_lengths, order, bool(causal))
    return back(Ring(peers, schedule, make_op(), mask).attend(q, k, v)).contiguous()


def _check_tensors(layout: str, tensors: dict[str, Any]) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or hasattr(x, "to_local"):
            raise InputError(f"{name} is a {type(x).__name__}; pass this rank's slice as a plain torch.Tensor.")
        if name != "mask" and x.ndim != len(layout):
            raise InputError(f"{name} has shape {list(x.shape)}, but layout {layout} needs {len(layout)} dimensions.")
        if x.device != tensors["q"].device:
            raise InputError(f"q is on {tensors['q'].device} and {name} on {x.device}; move them to one device.")


def _packed_lengths(queries: int, keys: int, q_bounds: Any, k_bounds: Any, mask: Any) -> tuple[list[int], list[int]]:
    if q_bounds is None:
        raise InputError("layout thd needs cu_seqlens; pass the bounds of this rank's slice of each sequence.")
    if mask is not None:
        raise InputError("layout thd takes no mask; leave the hidden tokens out of the packing, or use bshd.")
    sides = sequence_lengths(q_bounds), sequence_lengths(q_bounds if k_bounds is None else k_bounds)
    for name, tokens, lengths in (("q", queries, sides[0]), ("k", keys, sides[1])):
        if sum(lengths) != tokens:
            raise InputError(
                f"cu_seqlens ends at {sum(lengths)}, but {name} has {tokens} tokens here; "
                "pass the bounds of this rank's own slices, such as Split(...).cu_seqlens."
            )
    if len(sides[0]) != len(sides[1]):
        raise InputError(f"cu_seqlens has {len(sides[0])} sequences and cu_seqlens_k {len(sides[1])}; make them equal.")
    return sides
