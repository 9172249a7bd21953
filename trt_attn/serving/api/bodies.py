"""Parses a request's body. It never fetches anything."""

import base64
import io
import json
import re
from collections.abc import AsyncGenerator, Collection
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl

import anyio
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from trt_attn.errors import InputError
from trt_attn.serving import uploads
from trt_attn.serving.api.errors import ApiError
from trt_attn.serving.api.fields import Fields
from trt_attn.serving.refusals import FieldError

MAX_TEXT_BYTES = 256 * 1024
_MAX_FORM_FIELDS, _MAX_JSON_VALUES = 128, 2**16
_PIECE = 2**18  # One call on a whole body would hold the GIL, and with it every other request.
_MULTIPART, _URL_ENCODED = "multipart/form-data", "application/x-www-form-urlencoded"
_FORM_KEY = re.compile(r"(.*?)(?:\[(.*)\])?", re.DOTALL)  # name, name[] or name[key]
_DATA_URL_HEADER = re.compile(r"data:[^,]{0,256};base64,")

Form = tuple[dict[str, Any], dict[str, list[bytes]]]


@dataclass(frozen=True)
class Body:
    fields: Fields
    images: list[bytes] = field(default_factory=list)
    mask: bytes | None = None

    @property
    def upload_bytes(self) -> int:
        return sum(map(len, self.images)) + len(self.mask or b"")


def parse_generation(content: bytes) -> Body:
    return Body(Fields.parse(read_json(content), is_text=False))


async def parse_edit(content: bytes, content_type: str) -> Body:
    """Parse an edit's body: a form with files, or JSON with `data:` URLs. Raises ApiError if it has no image."""
    if is_form(content, content_type):
        values, files = await read_form(content, content_type, ("image", "mask"))
        if name := next((name for name in ("images", *files) if name in values), None):
            raise _not_a_file(name, name.removesuffix("s"))
        if len(files["mask"]) > 1:
            raise FieldError("mask", "mask is given twice. Give it once.")
        body = Body(Fields.parse(values, is_text=True), files["image"], next(iter(files["mask"]), None))
    else:
        body = await anyio.to_thread.run_sync(_from_json, content)
    if not body.images:
        raise ApiError(400, "missing_required_parameter", "image is missing. Send the file to edit.", "image")
    return body


def is_form(content: bytes, content_type: str) -> bool:
    """`curl -d` calls JSON a URL-encoded form too."""
    kind = content_type.lower()
    return kind.startswith(_MULTIPART) or (
        kind.startswith(_URL_ENCODED) and not content[:256].lstrip().startswith(b"{")
    )


def read_json(text: bytes) -> dict[str, Any]:
    # Parsed, a body of empty lists would take twenty times its size.
    if sum(map(text.count, b",[{")) > _MAX_JSON_VALUES:
        raise InputError(f"The body has over {_MAX_JSON_VALUES:,} commas and brackets. Send a JSON object of fields.")
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f'The body is not JSON ({error}). Send an object, like {{"prompt": "a boat"}}.') from error
    if not isinstance(content, dict):
        raise InputError('The body is not a JSON object. Send one, like {"prompt": "a boat"}.')
    return content


def _from_json(content: bytes) -> Body:
    values = read_json(content)
    images = values.pop("images", None) or []
    mask = values.pop("mask", None)
    if "image" in values or not isinstance(images, list):
        raise FieldError("images", 'In JSON, send "images": [{"image_url": "data:..."}]. Or send a form with files.')
    return Body(
        Fields.parse(values, is_text=False),
        [read_inline("images", image) for image in images],
        None if mask is None else read_inline("mask", mask),
    )


async def read_form(content: bytes, content_type: str, file_names: Collection[str]) -> Form:
    """A form's text fields, and the files under each of `file_names`. Raises InputError or ApiError."""
    if content_type.lower().startswith(_URL_ENCODED):  # HTTP libraries send a form that has no file in this way.
        if len(content) > MAX_TEXT_BYTES or content.count(b"&") >= _MAX_FORM_FIELDS:
            raise InputError(f"The form has over {_MAX_FORM_FIELDS} fields or {MAX_TEXT_BYTES:,} bytes. Send less.")
        pairs = parse_qsl(content.decode("latin-1"), keep_blank_values=True, encoding="latin-1")
        return await _from_form(FormData([*pairs]), file_names)
    limits = {"max_files": uploads.MAX_IMAGES + 1, "max_fields": _MAX_FORM_FIELDS, "max_part_size": MAX_TEXT_BYTES}
    # Latin-1 keeps the bytes. Starlette would fall back to it silently, and garble a prompt that is not UTF-8.
    headers = Headers({"content-type": f"{content_type}; charset=latin-1"})
    try:
        form = await MultiPartParser(headers, _pieces(content), **limits).parse()
    except (MultiPartException, FormParserError) as error:
        raise InputError(f"Cannot read the form: {error}") from error
    try:
        return await _from_form(form, file_names)
    finally:
        await form.close()


async def _pieces(content: bytes) -> AsyncGenerator[bytes, None]:
    for start in range(0, len(content), _PIECE):
        yield content[start : start + _PIECE]
        await anyio.lowlevel.checkpoint()


async def _from_form(form: FormData, file_names: Collection[str]) -> Form:
    values: dict[str, Any] = {}
    files: dict[str, list[bytes]] = {name: [] for name in file_names}
    for raw_key, raw_value in form.multi_items():
        key = _as_utf8(raw_key)
        value = _as_utf8(raw_value) if isinstance(raw_value, str) else raw_value
        match = _FORM_KEY.fullmatch(key)
        assert match is not None
        name, inner = match.groups()
        if name in files and isinstance(value, UploadFile):
            files[name].append(await value.read())
        elif name in files and inner != "image_url":  # A video's reference may be a data: URL under that key.
            raise _not_a_file(name, name)
        elif isinstance(value, UploadFile):
            raise ApiError(400, "unsupported_parameter", f"This server takes no file as {name[:80]}.", name[:80])
        elif inner is None and name not in values:
            values[name] = value
        elif inner == "" and isinstance(values.setdefault(name, []), list):
            values[name].append(value)
        elif inner and isinstance(values.setdefault(name, {}), dict) and inner not in values[name]:
            values[name][inner] = value
        else:
            raise FieldError(name[:80], f"{key[:80]} is given twice. Give it once.")
    return values, files


def _not_a_file(name: str, expected: str) -> FieldError:
    return FieldError(name, f"{name} is text, expected a file, as from curl -F {expected}=@FILE. No URL is fetched.")


def _as_utf8(latin1: str) -> str:
    """A byte that is not UTF-8 becomes half of a surrogate pair, which is refused with its field's name."""
    return latin1.encode("latin-1", "replace").decode(errors="surrogateescape")


def read_inline(name: str, reference: Any) -> bytes:
    url = reference.get("image_url") if isinstance(reference, dict) else None
    if not (isinstance(url, str) and (header := _DATA_URL_HEADER.match(url))):
        raise FieldError(name, f"{name} needs an image_url like data:image/png;base64,... This server fetches no URL.")
    file = io.BytesIO()
    pending = ""
    try:
        for start in range(header.end(), len(url), _PIECE):
            pending += "".join(url[start : start + _PIECE].split())
            whole_groups = len(pending) // 4 * 4
            file.write(base64.b64decode(pending[:whole_groups], validate=True))
            pending = pending[whole_groups:]
        file.write(base64.b64decode(pending, validate=True))
    except ValueError as error:
        raise FieldError(name, f"{name} is not base64 ({error}).") from error
    return file.getvalue()
