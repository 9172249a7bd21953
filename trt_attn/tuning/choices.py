"""The settings that `tune` searches. To add one, write a function like these and list it in `EXPORT_CHOICES`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from trt_attn.formats.tuning import Skipping
from trt_attn.skipping.config import ForecastConfig
from trt_attn.tuning.candidates import Recipe
from trt_attn.tuning.trials import Trials
from trt_attn.tuning.work import GemmError

_ORDERS_AND_WARMUPS = ((1, 1), (2, 2), (1, 3))
_CACHE_THRESHOLDS = (0.05, 0.08, 0.12, 0.2, 0.3, 0.5)
_SPARSITIES = (0.85, 0.7, 0.5)
_LEAST_SAVING = 0.05  # of a step's multiplications, for a sparsity to be worth drawing
_MOST_COMPUTED = 0.8  # of the steps
_ERRORS_REMOVED = (0.5, 0.85)  # the shares of the squared errors that the layers left in 16 bits account for

# From the best recipe so far, gives series of faster ones. Along a series, each is slower and more exact than the last.
ExportChoice = Callable[[Recipe, Trials], Iterator[Iterator[Recipe]]]


def skipping_ladders(steps: int) -> list[list[Skipping]]:
    """For each way to skip steps, its settings from the slowest, which skips none, to the fastest."""
    ladders = []
    for order, warmup in _ORDERS_AND_WARMUPS:
        counts = range(math.floor(_MOST_COMPUTED * steps), warmup, -1)
        ratios = (math.ceil(100 * (steps - warmup + 1) / (count - warmup + 1)) / 100 for count in counts)
        ladders.append([Skipping(forecast=ForecastConfig(ratio, order, warmup, steps)) for ratio in ratios])
    ladders.append([Skipping(cache_threshold=threshold) for threshold in _CACHE_THRESHOLDS])
    return [[Skipping(), *ladder] for ladder in ladders]


def linear_layers(recipe: Recipe, trials: Trials) -> Iterator[Iterator[Recipe]]:
    """Each of the target's formats, narrowest first, with more and more of the sensitive layers left in 16 bits."""

    def series(format: str) -> Iterator[Recipe]:
        yield (whole := recipe.plus(format, quantize=(format,)))
        gemms = trials.gemm_errors(whole)
        for share in _ERRORS_REMOVED:
            if 0 < len(kept := most_sensitive(gemms, share)) < len(gemms):
                rules = [f"{layer}=none" for gemm in kept for layer in gemm.layers]
                label = f"{format} but for {len(rules)} layer{'s' * (len(rules) > 1)}"
                yield recipe.plus(label, quantize=(format, *rules))

    return map(series, sorted(trials.target.formats, key=lambda format: format != "nvfp4"))


def attention_precision(recipe: Recipe, trials: Trials) -> Iterator[Iterator[Recipe]]:
    for precision in trials.target.precisions:
        yield iter([recipe.plus(f"{precision} attention", precision=precision)])


def sparse_attention(recipe: Recipe, trials: Trials) -> Iterator[Iterator[Recipe]]:
    """One more export serves every sparsity."""
    yield (
        replace(recipe.plus(f"sparsity {sparsity:g}", sparse_attention=True), sparsity=sparsity)
        for sparsity in _SPARSITIES
        if trials.target.tries_sparsity and trials.sparse_saving(sparsity) >= _LEAST_SAVING
    )


EXPORT_CHOICES: tuple[ExportChoice, ...] = (linear_layers, attention_precision, sparse_attention)


def most_sensitive(gemms: Sequence[GemmError], share: float) -> list[GemmError]:
    """The GEMMs with the most squared error for their work, up to `share` of all the squared error."""
    kept, remaining = [], share * sum(gemm.error**2 for gemm in gemms)
    for gemm in sorted(gemms, key=lambda gemm: -(gemm.error**2) / max(gemm.work, 1)):
        if remaining <= 0:
            break
        kept.append(gemm)
        remaining -= gemm.error**2
    return kept
