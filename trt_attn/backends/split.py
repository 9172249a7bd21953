"""The model in three parts, so that the host can skip the middle one.

The head ends with the first block that sees the image, the body is every later block, and the tail is what follows
them. An ONNX `If` would copy its condition to the host too, and cannot be part of a CUDA graph.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import onnx_ir as ir
from torch import Tensor

from trt_attn.backends.runner import Feed, Runner
from trt_attn.backends.signature import OUTPUT
from trt_attn.errors import InputError
from trt_attn.families.layout import RESIDUALS
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.manifest import StageRecord
from trt_attn.ops.nodes import cut, is_held

PARTS = HEAD, BODY, TAIL = "head", "body", "tail"
_WITH_IMAGE, _WITH_TEXT = (re.compile(rf"\b({own}_|all_)?tokens\b") for own in ("image", "text"))  # in a dimension


@dataclass(frozen=True)
class Split:
    """The parts' graphs, and the names of the values that hold the image's tokens, after any of the text's."""

    graphs: dict[str, ir.Model]
    first_input: str  # of the first block
    first_output: str
    last_output: str  # of the last block
    controlnet: list[str]  # the inputs that the body adds to the image between its blocks, in order
    after_text: set[str]  # those of the three streams that have the text's tokens before the image's

    @classmethod
    def of(cls, bundle: Bundle, model: ir.Model) -> Self:
        """Split along the manifest's stages, which works for any family. Raises InputError with under 2 blocks."""
        stages = bundle.manifest.stages
        values = ir.convenience.create_value_mapping(model.graph)

        def tokens(name: str) -> str:
            return str((values[name].shape or [None, None])[1])

        def image_stream(block: StageRecord) -> str | None:
            return next((name for name, value in block.outputs.items() if _WITH_IMAGE.search(tokens(value))), None)

        blocks = [index for index, stage in enumerate(stages) if stage.kind == "block" and image_stream(stage)]
        if len(blocks) < 2:
            raise InputError(f"Step caching needs 2 or more transformer blocks, and {bundle.path} has {len(blocks)}.")
        first, last = stages[blocks[0]], stages[blocks[-1]]
        head = stages[: blocks[0] + 1]
        body = stages[blocks[0] + 1 : blocks[-1] + 1]
        tail = stages[blocks[-1] + 1 :]
        first_input, first_output = (side[str(image_stream(first))] for side in (first.inputs, first.outputs))
        graphs = {
            HEAD: part_of(model, head, [first_input, *read_by([*body, *tail])]),
            BODY: part_of(model, body, read_by(tail)),
            TAIL: part_of(model, tail, [OUTPUT]),
        }
        glue = [stage for stage in body if stage.kind == "glue"]
        controlnet = [name for name in read_by(glue) if name.startswith(RESIDUALS)]
        last_output = last.outputs[str(image_stream(last))]
        after_text = {name for name in (first_input, first_output, last_output) if _WITH_TEXT.search(tokens(name))}
        return cls(graphs, first_input, first_output, last_output, controlnet, after_text)


def read_by(stages: Sequence[StageRecord]) -> list[str]:
    return [value for stage in stages for value in stage.inputs.values()]


def part_of(model: ir.Model, stages: Sequence[StageRecord], wanted: Sequence[str]) -> ir.Model:
    """Cut out the subgraph of `stages`. Its outputs are the values in `wanted` that those stages produce."""
    made = {value for stage in stages for value in stage.outputs.values()}
    inputs = [value for value in dict.fromkeys(read_by(stages)) if value not in made]
    return cut(model, inputs, [value for value in dict.fromkeys(wanted) if value in made])


class SplitRunner(Runner):
    def __init__(self, split: Split, runners: Sequence[Runner]) -> None:
        self.split, self._runners = split, dict(zip(PARTS, runners, strict=True))
        self._inputs = {part: [str(value.name) for value in model.graph.inputs] for part, model in split.graphs.items()}

    def infer(self, feed: Feed) -> dict[str, Tensor]:
        values = dict(feed)
        for part in (HEAD, BODY):
            values |= self.infer_part(part, values)
        return self.infer_part(TAIL, values)

    def hold(self, feed: Feed) -> None:
        for part, runner in self._runners.items():
            runner.hold({name: x for name, x in feed.items() if name in self._inputs[part]})

    def infer_part(self, part: str, values: Feed) -> dict[str, Tensor]:
        """Run one part. `values` holds the graph's inputs and the outputs of the earlier parts."""
        names = [name for name in self._inputs[part] if not is_held(name)]
        return self._runners[part].infer({name: values[name] for name in names})
