"""`--attention auto`: the fastest choice of attention among those that keep the bundle's promises."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from trt_attn.backends.base import Unavailable
from trt_attn.backends.tensorrt.attention_options import ATTENTIONS, lowered_nodes, plugin_nodes, why_unsuited
from trt_attn.errors import RequirementError
from trt_attn.formats import engines
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.engines import BlockTiming, Timings
from trt_attn.plugins.cuda import compiler, selfcheck
from trt_attn.plugins.cuda.device import Gpu
from trt_attn.plugins.cuda.plan import plan
from trt_attn.plugins.cuda.variant import Target

log = logging.getLogger(__name__)


def candidates(graph: ir.Graph, gpu: Gpu, launcher: str) -> list[str]:
    """The choices of attention that differ for this graph, suit it, and have kernels here. Logs why any is left out."""
    distinct = {len(lowered_nodes(graph, attention)): attention for attention in ("native", "plugin", "stock")}.values()
    usable, errors = [], []
    for attention in ATTENTIONS:
        if attention not in distinct:
            continue
        if reason := why_unsuited(graph, attention):
            log.info("--attention %s is left out: %s.", attention, reason)
            continue
        try:
            for op, inputs in plugin_nodes(graph, attention):
                next(selfcheck.passing(op, inputs, plan(op, inputs, Target.of(gpu.arch, launcher == "aot")), gpu))
            usable.append(attention)
        except RequirementError as error:
            errors.append(error)
            log.warning("--attention %s is left out: %s", attention, error)
    if not usable:
        raise errors[0]
    return usable


def timings_for(
    bundle: Bundle,
    build: Mapping[str, Any],
    among: Sequence[str],
    launcher: str,
    measure: Callable[[], list[BlockTiming]],
) -> Timings | None:
    """Reuse the timings of an engine matching `build`, or else call `measure`. None if timing is unavailable."""
    kernels = compiler.fingerprint()
    for record in engines.stored(bundle).values():
        stored = record.timings if record.config.matches(build) else None
        if stored and (stored.launcher, stored.kernels, set(stored.totals())) == (launcher, kernels, set(among)):
            return stored
    try:
        return Timings(launcher=launcher, kernels=kernels, blocks=measure())
    except Unavailable as reason:
        log.warning("This engine may not be the fastest: nothing can be timed, since %s.", reason)
        return None


def fastest(timings: Timings) -> str:
    """Return the fastest choice of attention, and log the table of timings."""
    totals = timings.totals()
    best = min(totals, key=totals.__getitem__)
    rows = {f"{block.path} (1 of {block.count})": block.seconds for block in timings.blocks} | {"all blocks": totals}
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{attention:>10}" for attention in totals)]
    lines += [
        f"{label:{width}}" + "".join(f"{1e3 * row[attention]:10.3f}" for attention in totals)
        for label, row in rows.items()
    ]
    log.info("Milliseconds a block:\n%s\nThe fastest is --attention %s.", "\n".join(lines), best)
    return best
