"""The fields of a request for a video, from a form or JSON."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from anyio import to_thread
from pydantic import BeforeValidator, Field

from trt_attn.serving.api import bodies
from trt_attn.serving.api.fields import RequestFields
from trt_attn.serving.refusals import FieldError
from trt_attn.serving.uploads import REFERENCE


def _from_text(value: Any) -> Any:
    """OpenAI's `seconds` is text, also in JSON."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d{1,9}(\.\d{1,20})?", value) else value


class VideoFields(RequestFields):
    HARMLESS: ClassVar = {"n": (1, "1")}
    REPLACEMENTS: ClassVar = {
        **RequestFields.REPLACEMENTS,
        **dict.fromkeys(("image", "images", "image_url", "reference_url"), REFERENCE),
        "duration": "seconds",
        "frames": "num_frames",
        "frame_rate": "fps",
    }

    seconds: Annotated[float, BeforeValidator(_from_text), Field(gt=0, le=3600)] | None = None
    num_frames: Annotated[int, Field(ge=1, le=100_000)] | None = None
    fps: Annotated[float, Field(ge=1, le=120)] | None = None
    guidance_scale_2: float | None = None
    flow_shift: float | None = None


@dataclass(frozen=True)
class VideoBody:
    fields: VideoFields
    reference: bytes | None  # the file of the image to start from


async def parse(content: bytes, content_type: str) -> VideoBody:
    """Raises InputError or ApiError. It never fetches anything."""
    if not bodies.is_form(content, content_type):
        return await to_thread.run_sync(lambda: _body(bodies.read_json(content), [], is_text=False))
    values, files = await bodies.read_form(content, content_type, [REFERENCE])
    return _body(values, files[REFERENCE], is_text=True)


def _body(values: dict[str, Any], files: list[bytes], is_text: bool) -> VideoBody:
    if (inline := values.pop(REFERENCE, None)) is not None:
        files = [*files, bodies.read_inline(REFERENCE, inline)]
    if len(files) > 1:
        raise FieldError(REFERENCE, f"{REFERENCE} is given twice. Give it once.")
    return VideoBody(VideoFields.parse(values, is_text), next(iter(files), None))
