"""Times one block of each kind with each choice of attention, for `--attention auto`.

A plugin splits TensorRT's fused regions, so a faster kernel can still make a slower block. So whole blocks are timed.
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
    choices: Sequence[AttentionBuildOptions],
) -> list[BlockTiming]:
    """Build one block of each kind for the engine's ranges, and time it at the shapes that the engine is tuned for.

    A choice of attention that fails is left out, with a warning. Raises RequirementError if all fail.
    """
    assert toolchain.gpu is not None
    device = devices.cuda(toolchain.gpu.index)
    usable = list(choices)

    def time_block(path: str, block: ir.Model) -> dict[str, float]:
        profile, runs = profile_of(block.graph, bounds), {}
        specs = {str(value.name): spec_of(value) for value in block.graph.inputs}
        # Zeros would draw less power, and so run faster.
        feed = {name: random_input(dtypes.to_torch(spec.dtype), profile[name][1]) for name, spec in specs.items()}
        with progress.task(f"Timing {path}", len(usable)) as advance:
            for build_options in list(usable):
                try:
                    runner = build_runner(block, profile, toolchain, build_options, bundle.path)
                    runner.infer(feed)
                    runs[build_options.attention] = runner.repeat
                except (RequirementError, torch.OutOfMemoryError) as error:
                    usable.remove(build_options)
                    if not usable:
                        raise RequirementError(f"No choice of attention builds and runs for {path}. {error}") from error
                    log.warning(
                        "--attention %s is left out, since it failed on %s: %s", build_options.attention, path, error
                    )
                advance(1)
            with torch.cuda.device(device):
                return timing.median_seconds(runs, timing.cuda_event_timer(device), _ROUNDS)

    results = []
    for path, count, block in _one_of_each_kind(bundle, model):
        results.append(BlockTiming(path=path, count=count, seconds=time_block(path, block)))
        torch.cuda.empty_cache()  # TensorRT's builder cannot use what PyTorch keeps.
    return results


def _one_of_each_kind(bundle: Bundle, model: ir.Model) -> list[tuple[str, int, ir.Model]]:
    """For each kind of block: one block's path, the number of such blocks, and its graph. A module counts as one."""
    kinds: dict[object, list[StageRecord]] = {}
    for stage in bundle.manifest.stages:
        if stage.kind == "block":
            parts = *(record.op for record in stage.ops), *(linear.format for linear in stage.linears)
            kinds.setdefault((stage.path.rpartition(".")[0], *parts), []).append(stage)
    return [
        (alike[0].path, len(alike), cut(model, list(alike[0].inputs.values()), list(alike[0].outputs.values())))
        for alike in kinds.values()
    ] or [("the model", 1, model)]
