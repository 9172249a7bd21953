"""The call of a transformer that `bench` times."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from trt_attn.errors import InputError
from trt_attn.exporter.pipeline.probes import calls_at
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.captures import stored_calls
from trt_attn.formats.nested import tensors_in
from trt_attn.sizes import Size, parse_count, parse_range, parse_size
from trt_attn.tools.bench.step_report import TARGET_SIZE

CPU_SIZE = Size(256, 256)


class StepCall(NamedTuple):
    arguments: dict[str, Any]  # of diffusers' forward
    shapes: dict[str, list[int]]
    size: Size
    text_tokens: int
    frames: int
    ranges: dict[str, Any]  # the options of `build` for a plugin-free engine
    dimensions: dict[str, int] | None = None  # of a graph with fixed inputs
    uncovered: str = ""  # why the bundle's engine cannot take the call
    notes: Sequence[str] = ()


def learned_call(bundle: Bundle, size: Size | None, text_tokens: int, on_gpu: bool) -> StepCall:
    """The first call that the bundle's pipeline makes for one prompt, or a stored call if there is no pipeline.

    Raises InputError if the pipeline refuses the size, or if a size is given and there is no pipeline.
    """
    rules = bundle.manifest.source.ranges
    if size and not (rules and bundle.source_pipeline):
        raise InputError(f"--size needs the pipeline that {bundle.path} was exported from. Leave it out.")
    frames, ranges, notes = 1, {}, []
    if rules:
        _, largest = parse_range(rules.size, parse_size, lambda end: end.width * end.height)
        text_tokens = min(text_tokens, parse_range(rules.text_tokens, parse_count, int)[1])
        fewest, most = parse_range(rules.frames or 1, parse_count, int)
        frames = most if on_gpu else min(most, max(fewest, rules.frame_step + rules.frame_remainder))
        size = size or (CPU_SIZE if not on_gpu else largest if rules.frames else TARGET_SIZE)
    size = size or CPU_SIZE
    if rules and bundle.source_pipeline:
        arguments = calls_at(bundle, size, 1, text_tokens, frames)[0]
        ranges = {"size": str(size), "batch": 1, "text_tokens": text_tokens, "frames": frames if rules.frames else None}
    else:
        arguments = stored_calls(bundle)[0]
        notes = ["No pipeline is found around the source, so a step is timed on the export's smallest call."]
    arguments.pop("return_dict", None)
    shapes = {name: list(tensor.shape) for name, tensor in tensors_in(arguments).items()}
    return StepCall(arguments, shapes, size, text_tokens, frames, ranges, notes=notes)
