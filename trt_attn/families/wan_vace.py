"""Wan VACE: Wan with a second list of blocks, which turns a control video into hints for some of the first's."""

from collections.abc import Mapping
from typing import Any, ClassVar

from trt_attn.families import shapes_of
from trt_attn.families.base import MAX_DEPTH, Family, Pipeline, Ranges, Shapes
from trt_attn.families.naming import names
from trt_attn.families.wan import Wan

_IN_BLOCKS = {old: new for old, new in Wan.original_names.items() if old.startswith("blocks.")}


class WanVACE(Family):
    class_name = "WanVACETransformer3DModel"
    signatures = ("vace_patch_embedding.weight",)
    resembles = (Wan.class_name,)
    original_names = (
        Wan.original_names
        | names(_IN_BLOCKS, "vace_", "vace_")
        | names({"before_proj": "proj_in", "after_proj": "proj_out"}, "vace_blocks.#.", "vace_blocks.#.")
    )
    sensitive_blocks = Wan.sensitive_blocks
    sibling_layers = tuple(pattern for pattern in Wan.sibling_layers if "vace" not in pattern)
    processors = Wan.processors
    pipelines: ClassVar[Mapping[str, Pipeline]] = {"WanVACEPipeline": Wan.pipelines["WanPipeline"]}
    makes_video = True

    @property
    def default_ranges(self) -> Ranges:
        """The pipeline makes one video at a time."""
        return Ranges(size="480x480..832x832", batch="1", frames="1..81")

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        return Wan.infer_config(shapes) | {"vace_in_channels": shapes["vace_patch_embedding.weight"][1]}

    @classmethod
    def usual_config(cls, shapes: Shapes) -> dict[str, Any]:
        """The published models space their hints evenly."""
        blocks, hints = shapes_of.depth(shapes, "blocks"), shapes_of.depth(shapes, "vace_blocks")
        is_even = hints and blocks % hints == 0 and blocks <= MAX_DEPTH
        return {"vace_layers": list(range(0, blocks, blocks // hints)) if is_even else None}
