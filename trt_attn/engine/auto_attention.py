"""`--attention auto`: the fastest arrangement among those that keep the bundle's promises."""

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
    """The arrangements that differ for this graph, suit it, and have kernels here. Says why any is left out."""
    distinct = {len(lowered_nodes(graph, each)): each for each in ("native", "plugin", "stock")}.values()
    usable, errors = [], []
    for each in (each for each in ATTENTIONS if each in distinct):
        if reason := why_unsuited(graph, each):
            log.info("--attention %s is left out: %s.", each, reason)
            continue
        try:
            for op, inputs in plugin_nodes(graph, each):
                next(selfcheck.passing(op, inputs, plan(op, inputs, Target.of(gpu.arch, launcher == "aot")), gpu))
            usable.append(each)
        except RequirementError as error:
            errors.append(error)
            log.warning("--attention %s is left out: %s", each, error)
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
    """Those stored with an engine whose config has the values of `build`, or else new ones. None if it cannot time."""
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
    """Also prints the timings."""
    totals = timings.totals()
    best = min(totals, key=totals.__getitem__)
    rows = {f"{block.path} (1 of {block.count})": block.seconds for block in timings.blocks} | {"all blocks": totals}
    width = max(map(len, rows))
    lines = [" " * width + "".join(f"{each:>10}" for each in totals)]
    lines += [
        f"{label:{width}}" + "".join(f"{1e3 * row[each]:10.3f}" for each in totals) for label, row in rows.items()
    ]
    log.info("Milliseconds a block:\n%s\nThe fastest is --attention %s.", "\n".join(lines), best)
    return best
