"""Times one block of each kind in each arrangement, for `--attention auto`.

A plugin splits TensorRT's fused regions, so a faster kernel can still make a slower block. Only the block can say.
"""

import logging
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import torch

from trt_attn import progress
from trt_attn.backends import devices, timing
from trt_attn.backends.example_inputs import random_input
from trt_attn.backends.profile import Bounds, profile_of
from trt_attn.backends.tensorrt.attention_options import AttentionBuildOptions
from trt_attn.backends.tensorrt.backend import build_runner
from trt_attn.backends.tensorrt.toolchain import Toolchain
from trt_attn.errors import RequirementError
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.engines import BlockTiming
from trt_attn.formats.manifest import StageRecord
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import cut, spec_of

log = logging.getLogger(__name__)

_ROUNDS = 15


def time_blocks(
    bundle: Bundle,
    model: ir.Model,
    bounds: Mapping[str, Bounds],
    toolchain: Toolchain,
    arrangements: Sequence[AttentionBuildOptions],
) -> list[BlockTiming]:
    """Each block is built for the engine's ranges, and timed at the shapes that the engine is tuned for.

    An arrangement that fails is left out, with a warning. It is an error if all do.
    """
    assert toolchain.gpu is not None
    device, usable = devices.cuda(toolchain.gpu.index), list(arrangements)

    def time_block(path: str, block: ir.Model) -> dict[str, float]:
        profile, runs = profile_of(block.graph, bounds), {}
        specs = {str(value.name): spec_of(value) for value in block.graph.inputs}
        # Zeros would draw less power, and so run faster.
        feed = {name: random_input(dtypes.to_torch(spec.dtype), profile[name][1]) for name, spec in specs.items()}
        with progress.task(f"Timing {path}", len(usable)) as advance:
            for each in list(usable):
                try:
                    runner = build_runner(block, profile, toolchain, each, bundle.path)
                    runner.infer(feed)
                    runs[each.attention] = runner.repeat
                except (RequirementError, torch.OutOfMemoryError) as error:
                    usable.remove(each)
                    if not usable:
                        raise RequirementError(f"No arrangement of {path} builds and runs. {error}") from error
                    log.warning("--attention %s is left out, since it failed on %s: %s", each.attention, path, error)
                advance(1)
            with torch.cuda.device(device):
                return timing.median_seconds(runs, timing.cuda_event_timer(device), _ROUNDS)

    results = []
    for path, count, block in _one_of_each_kind(bundle, model):
        results.append(BlockTiming(path=path, count=count, seconds=time_block(path, block)))
        torch.cuda.empty_cache()  # TensorRT's builder cannot use what PyTorch keeps.
    return results


def _one_of_each_kind(bundle: Bundle, model: ir.Model) -> list[tuple[str, int, ir.Model]]:
    """Its path, how many blocks are like it, and its graph. A module that is not made of blocks counts as one."""
    kinds: dict[object, list[StageRecord]] = {}
    for stage in bundle.manifest.stages:
        if stage.kind == "block":
            parts = *(each.op for each in stage.ops), *(each.format for each in stage.linears)
            kinds.setdefault((stage.path.rpartition(".")[0], *parts), []).append(stage)
    return [
        (alike[0].path, len(alike), cut(model, list(alike[0].inputs.values()), list(alike[0].outputs.values())))
        for alike in kinds.values()
    ] or [("the model", 1, model)]
