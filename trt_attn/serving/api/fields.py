"""A request's fields, from JSON or a form. A field that the server cannot honour is refused by name."""

import re
from collections.abc import Mapping
from reprlib import repr as shortened
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from trt_attn.formats.repository import LORA_NAME
from trt_attn.serving.api.errors import ApiError
from trt_attn.serving.refusals import FieldError, blaming
from trt_attn.sizes import parse_size

MAX_N = 10
# OpenAI's other fields pass where they ask for nothing that the server would not do anyway.
_HARMLESS: dict[str, tuple[object, ...]] = {
    "background": ("auto", "opaque"),
    "moderation": ("auto", "low"),
    "partial_images": (0, "0"),
    "stream": (False, "false"),
}
_UNUSED = ("user", "safety_identifier")  # They name the caller, and do not change the image.
_RENAMED = {"num_inference_steps": "steps", "guidance_scale": "guidance", "lora": "loras"}
_RENAMED |= {"width": "size", "height": "size", "mask_image": "mask"}
_RENAMED |= dict.fromkeys(("image", "images", "mask"), "/v1/images/edits")


class Fields(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    prompt: str
    model: str | None = None
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    size: str = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100
    quality: Literal["auto", "standard", "high", "hd"] = "auto"  # The last two skip no steps.
    seed: Annotated[int, Field(ge=0, le=2**63 - MAX_N)] | None = None
    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    true_cfg_scale: float | None = None
    loras: dict[str, float] | list[str] | str = ""

    @classmethod
    def parse(cls, given: Mapping[str, Any], is_text: bool) -> Self:
        """Check a request's fields. Raises ApiError or FieldError, which name the field.

        `is_text` is for a form, whose numbers are text. A null counts as left out.
        """
        values = {
            name: value
            for name, value in given.items()
            if value is not None and name not in _UNUSED and value not in _HARMLESS.get(name, ())
        }
        if unknown := [name for name in values if name not in cls.model_fields]:
            name = unknown[0]
            remedy = f"Use {_RENAMED[name]}." if name in _RENAMED else "Leave it out."
            message = f"This server cannot honour {name[:80]} = {shortened(values[name])}. {remedy}"
            raise ApiError(400, "unsupported_parameter", message, name[:80])
        try:
            fields = cls.model_validate(values, strict=not is_text)
        except ValidationError as error:
            raise _refusal(error, values) from error
        if fields.output_format == "png" and fields.output_compression != 100:
            raise FieldError("output_compression", "output_compression is for jpeg and webp, not png. Leave it out.")
        return fields

    def sides(self) -> dict[str, int]:
        with blaming("size"):
            return {} if self.size == "auto" else parse_size(self.size[:80])._asdict()

    def lora_text(self) -> str:
        """`loras` as the `NAME[:SCALE],...` text that Triton's models take."""
        if not isinstance(self.loras, dict):
            return self.loras if isinstance(self.loras, str) else ",".join(self.loras)
        for name in self.loras:
            if not re.fullmatch(LORA_NAME, name):
                raise FieldError("loras", f"loras names {shortened(name)}; use a name from GET /v1/models.")
        return ",".join(f"{name}:{scale!r}" for name, scale in self.loras.items())


def _refusal(error: ValidationError, values: Mapping[str, Any]) -> Exception:
    detail = error.errors()[0]
    name = str(detail["loc"][0])
    if name not in values:
        return ApiError(400, "missing_required_parameter", f"{name} is missing.", name)
    expected = detail["msg"].replace("Input should be", "expected").replace("a valid ", "")
    if name == "loras":
        expected = 'expected names and scales, like {"ink": 0.8}'
    return FieldError(name, f"{name} is {shortened(values[name])}, {expected}.")
