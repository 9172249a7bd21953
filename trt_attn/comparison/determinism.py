"""Whether a graph gives one sample the same bits, however it is run."""

from collections.abc import Collection, Iterator, Mapping

import onnx_ir as ir
import torch
from torch import Tensor

from trt_attn.backends.base import Backend
from trt_attn.backends.runner import Feed

_THREADS = (1, 3)


def changed_shares(
    backend: Backend, model: ir.Model, feed: Feed, batched: Collection[str], first: Feed, whole: bool = False
) -> Iterator[tuple[str, float]]:
    """For each other way to run `feed`, the share of the outputs' elements that differ from `first`.

    `batched` names the inputs whose first axis is the batch.
    """

    def run(feeds: list[Feed], threads: int = 0) -> list[Feed]:
        return backend.run_whole(model, feeds, threads) if whole else backend.run(model, feeds, threads)

    yield "on a rerun", max(_changed(first, outputs) for outputs in run([feed, feed]))
    count = len(next(iter(first.values())))
    largest = backend.bounds["batch"][-1] if whole and "batch" in backend.bounds else count + 2
    for before, after in ((1, 0), (1, 1)):
        if (batch := before + count + after) <= largest and (batched or not whole):
            larger = in_larger_batch(feed, batched, before, after)
            ours = {name: x[before : before + count] for name, x in run([larger])[0].items()}
            yield f"in a batch of {batch}", _changed(first, ours)
    for threads in _THREADS if backend.has_threads else ():
        yield f"on {threads} thread{'s' * (threads > 1)}", _changed(first, run([feed], threads)[0])


def in_larger_batch(feed: Feed, batched: Collection[str], before: int, after: int) -> Feed:
    """Batch `feed` between other samples. Their magnitudes differ, which exposes a scale shared by the batch."""

    def larger(x: Tensor) -> Tensor:
        other = x[:1].flip(-1) / 4 if x.is_floating_point() else x[:1]
        return torch.cat([other] * before + [x] + [other] * after)

    return {name: larger(x) if name in batched else x for name, x in feed.items()}


def _changed(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    def bits(x: Tensor) -> Tensor:
        return x.view(torch.int16 if x.itemsize == 2 else torch.int32)

    changed = sum(int((bits(x) != bits(second[name])).sum()) for name, x in first.items())
    return changed / sum(x.numel() for x in first.values())
