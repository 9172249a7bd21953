"""Small stand-ins for masks and weights, by which ranks tell whether they hold the same ones."""

import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from trt_attn.parallel.peers import Peers

_ELEMENTS_AT_ONCE = 1 << 22
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SAMPLED = 16  # elements of each weight

_mask_digests: Any = WeakIdKeyDictionary()  # by mask: its version, and its digest then


def mask_digest(mask: Tensor) -> int:
    """A checksum of the mask's values. It is cached until the mask changes, since reading it waits for the GPU."""
    if mask.is_inference():  # PyTorch does not count the changes of such a tensor.
        return _checksum(mask)
    version, digest = _mask_digests.get(mask, (None, 0))
    if version != mask._version:
        digest = _checksum(mask)
        _mask_digests[mask] = mask._version, digest
    return digest


def _checksum(x: Tensor) -> int:
    """Each row is reduced on its device, in integers, so every device gives the same result."""
    if not x.numel():
        return 0
    bits = torch.atleast_2d(x.detach()).view(_SAME_WIDTH[x.itemsize])
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(1, 1 << 31, bits.shape[-1:], generator=generator, device="cpu").to(x.device)
    rows_at_once = max(1, _ELEMENTS_AT_ONCE * bits.shape[-2] // bits.numel())
    sums = torch.cat([(rows * factors).sum(-1) for rows in bits.split(rows_at_once, -2)], -1)
    return zlib.crc32(sums.cpu().numpy().tobytes())


def is_sharded(weight: Tensor) -> bool:
    """Whether FSDP or tensor parallelism has sharded the weight."""
    return any(hasattr(weight, mark) for mark in ("placements", "_is_flat_param", "_fsdp_flattened"))


def weight_differences(peers: Peers, weights: Mapping[str, Tensor], device: torch.device) -> Tensor:
    """`[ranks, weights]`: the relative distance of some values of each weight from rank 0's. All ranks call it.

    The distance is NaN for a weight that a rank cannot read, because it is sharded, of a quantised class, or offloaded.
    """
    by_kind = defaultdict(list)  # Weights of one device and dtype are copied together, to save launches.
    for index, weight in enumerate(weights.values()):
        values = weight.detach()
        if type(values) is Tensor and values.numel() and not values.is_meta and not is_sharded(weight):
            flat = values.flatten()
            if len(flat) < _SAMPLED:
                flat = flat.repeat(_SAMPLED)
            step = len(flat) // _SAMPLED
            step -= 1 - step % 2  # An odd step visits different columns.
            by_kind[flat.device, flat.dtype].append((index, flat[: step * _SAMPLED : step]))
    samples = torch.full((len(weights), _SAMPLED), torch.nan, dtype=torch.float32, device=device)
    for members in by_kind.values():
        indices, rows = zip(*members, strict=True)
        samples[list(indices)] = torch.stack(rows).to(samples)
    by_rank = torch.stack(peers.all_gather(samples)).cpu()
    return (by_rank - by_rank[0]).norm(dim=2) / by_rank[0].norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
