"""A request's fields, from JSON or a form. A field that the server cannot honour is refused by name."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from reprlib import repr as shortened
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from trt_attn.formats.repository import LORA_NAME
from trt_attn.serving.api.errors import ApiError
from trt_attn.serving.refusals import FieldError, blaming
from trt_attn.sizes import parse_size

MAX_N = 10
_UNUSED = ("user", "safety_identifier")  # They name the caller, and do not change the result.
_ALIASES = {"num_inference_steps": "steps", "guidance_scale": "guidance"}  # diffusers' names
_RANDOM_SEED = (-1, "-1")


class RequestFields(BaseModel):
    """What requests for images and for videos have in common."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # Other fields pass where they ask for nothing that the server would not do anyway.
    HARMLESS: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    REPLACEMENTS: ClassVar[Mapping[str, str]] = {"lora": "loras", "width": "size", "height": "size"}  # for a refusal

    prompt: str
    model: str | None = None
    size: str = "auto"
    seed: Annotated[int, Field(ge=0, le=2**63 - MAX_N)] | None = None
    steps: int | None = None
    guidance: float | None = None
    negative_prompt: str | None = None
    loras: dict[str, float] | list[str] | str = ""
    quality: Literal["auto", "low", "medium", "standard", "high", "hd", "xhigh", "max"] = "auto"
    _sent_as: dict[str, str] = PrivateAttr({})  # the alias that the client used for a field

    @classmethod
    def parse(cls, given: Mapping[str, Any], is_text: bool) -> Self:
        """Check a request's fields. Raises ApiError or FieldError, which name the field.

        `is_text` is for a form, whose numbers are text. A null counts as left out.
        """
        values = {
            name: value
            for name, value in given.items()
            if value is not None and name not in _UNUSED and value not in cls.HARMLESS.get(name, ())
        }
        if values.get("seed") in _RANDOM_SEED:
            del values["seed"]
        sent_as = {name: alias for alias, name in _ALIASES.items() if alias in values}
        for name, alias in sent_as.items():
            value = values.pop(alias)
            if values.setdefault(name, value) is not value and values[name] != value:
                raise FieldError(alias, f"{alias} and {name} mean the same, but differ. Give only one.")
        if unknown := [name for name in values if name not in cls.model_fields]:
            name = unknown[0]
            remedy = f"Use {cls.REPLACEMENTS[name]}." if name in cls.REPLACEMENTS else "Leave it out."
            message = f"This server cannot honour {name[:80]} = {shortened(values[name])}. {remedy}"
            raise ApiError(400, "unsupported_parameter", message, name[:80])
        with _renaming(sent_as):
            try:
                fields = cls.model_validate(values, strict=not is_text)
            except ValidationError as error:
                raise _refusal(error, values) from error
        fields._sent_as = sent_as
        fields.check_together()
        return fields

    @property
    def is_high_quality(self) -> bool:
        return self.quality in ("high", "hd", "xhigh", "max")

    def check_together(self) -> None:
        """Raises FieldError for fields that are each valid, but that contradict each other."""

    @contextmanager
    def under_clients_names(self) -> Iterator[None]:
        """Make a refusal in the block name a field as the client did."""
        with _renaming(self._sent_as):
            yield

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


class Fields(RequestFields):
    """Those of a request for images."""

    HARMLESS: ClassVar = {
        "background": ("auto", "opaque"),
        "moderation": ("auto", "low"),
        "input_fidelity": ("low",),
        "store": (False, "false"),
    }
    REPLACEMENTS: ClassVar = {
        **RequestFields.REPLACEMENTS,
        "mask_image": "mask",
        **dict.fromkeys(("image", "images", "mask"), "/v1/images/edits"),
    }

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    response_format: Literal["b64_json", "url"] | None = None
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: Annotated[int, Field(ge=0, le=100)] = 100
    style: Literal["vivid", "natural"] | None = None  # DALL-E 3 rewrote the prompt by it. Here the prompt stays.
    true_cfg_scale: float | None = None
    strength: float | None = None
    stream: bool = False
    partial_images: Annotated[int, Field(ge=0, le=3)] = 0

    def check_together(self) -> None:
        if self.output_format == "png" and self.output_compression != 100:
            raise FieldError("output_compression", "output_compression is for jpeg and webp, not png. Leave it out.")
        if self.partial_images and not self.stream:
            raise FieldError("partial_images", "partial_images are sent as events. Set stream to true.")
        if self.stream and self.n > 1:
            raise FieldError("n", f"n is {self.n}, but a stream's events are of one image. Send a request for each.")
        if self.stream and self.response_format == "url":
            raise FieldError("response_format", "A stream's events hold b64_json, not a url. Leave it out.")


@contextmanager
def _renaming(sent_as: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except FieldError as error:
        if (alias := sent_as.get(error.field)) is None:
            raise
        raise FieldError(alias, re.sub(rf"^{error.field}\b", alias, str(error))) from error


def _refusal(error: ValidationError, values: Mapping[str, Any]) -> Exception:
    detail = error.errors()[0]
    name = str(detail["loc"][0])
    if name not in values:
        return ApiError(400, "missing_required_parameter", f"{name} is missing.", name)
    expected = detail["msg"].replace("Input should be", "expected").replace("a valid ", "")
    if name == "loras":
        expected = 'expected names and scales, like {"ink": 0.8}'
    return FieldError(name, f"{name} is {shortened(values[name])}, {expected}.")
