"""Reads a request's body, up to a limit. It never fetches anything."""

import base64
import json
import re
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

import anyio
from fastapi import Request
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from trt_attn.errors import InputError
from trt_attn.serving import uploads
from trt_attn.serving.api.errors import ApiError
from trt_attn.serving.api.fields import Fields
from trt_attn.serving.refusals import FieldError

_MAX_TEXT_BYTES, _MAX_FORM_FIELDS, _READ_SECONDS = 256 * 1024, 128, 120
_FORM_KEY = re.compile(r"(.*?)(?:\[(.*)\])?", re.DOTALL)  # name, name[] or name[key]


@dataclass(frozen=True)
class Body:
    fields: Fields
    images: list[bytes] = field(default_factory=list)
    mask: bytes | None = None


async def read_generation(request: Request) -> Body:
    return Body(Fields.parse(await _json(request, _MAX_TEXT_BYTES), is_text=False))


async def read_edit(request: Request) -> Body:
    """A form with files, or JSON with `data:` URLs."""
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        body = await _form(request)
    else:
        given = await _json(request, uploads.MAX_BYTES)
        images, mask = given.pop("images", None) or [], given.pop("mask", None)
        if "image" in given or not isinstance(images, list):
            raise FieldError(
                "images", 'In JSON, send "images": [{"image_url": "data:..."}]. Or send a form with files.'
            )
        body = Body(
            Fields.parse(given, is_text=False),
            [_inline("images", each) for each in images],
            None if mask is None else _inline("mask", mask),
        )
    if not body.images:
        raise ApiError(400, "missing_required_parameter", "image is missing. Send the file to edit.", "image")
    return body


async def _chunks(request: Request, most: int) -> AsyncGenerator[bytes, None]:
    too_large = ApiError(413, "request_too_large", f"The body is over the limit of {most:,} bytes.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    stream, deadline, count = request.stream(), anyio.current_time() + _READ_SECONDS, 0
    while True:
        with anyio.CancelScope(deadline=deadline) as timeout:  # An upload holds a place in the queue.
            chunk = await anext(stream, None)
        if timeout.cancelled_caught:
            raise ApiError(408, "request_timeout", f"The body did not arrive within {_READ_SECONDS} s.")
        if chunk is None:
            return
        if (count := count + len(chunk)) > most:
            raise too_large
        yield chunk


async def _json(request: Request, most: int) -> dict[str, Any]:
    try:
        content = json.loads(b"".join([chunk async for chunk in _chunks(request, most)]))
    except (ValueError, RecursionError) as error:
        raise InputError(f'The body is not JSON ({error}). Send an object, like {{"prompt": "a boat"}}.') from error
    if not isinstance(content, dict):
        raise InputError('The body is not a JSON object. Send one, like {"prompt": "a boat"}.')
    return content


async def _form(request: Request) -> Body:
    limits = {"max_files": uploads.MAX_IMAGES + 1, "max_fields": _MAX_FORM_FIELDS, "max_part_size": _MAX_TEXT_BYTES}
    try:
        form = await MultiPartParser(request.headers, _chunks(request, uploads.MAX_BYTES), **limits).parse()
    except (MultiPartException, FormParserError) as error:
        raise InputError(f"Cannot read the form: {error}") from error
    try:
        return await _from_form(form)
    finally:
        await form.close()


async def _from_form(form: FormData) -> Body:
    given: dict[str, Any] = {}
    files: dict[str, list[bytes]] = {"image": [], "mask": []}
    for key, value in form.multi_items():
        match = _FORM_KEY.fullmatch(key)
        assert match is not None
        name, inner = match.groups()
        if name in files and isinstance(value, UploadFile):
            files[name].append(await value.read())
        elif name in files or name == "images":
            raise FieldError(name, f"{name} is text, expected a file, as from curl -F image=@FILE. No URL is fetched.")
        elif isinstance(value, UploadFile):
            raise ApiError(400, "unsupported_parameter", f"This server takes no file as {name[:80]}.", name[:80])
        elif inner is None and name not in given:
            given[name] = value
        elif inner == "" and isinstance(given.setdefault(name, []), list):
            given[name].append(value)
        elif inner and isinstance(given.setdefault(name, {}), dict) and inner not in given[name]:
            given[name][inner] = value
        else:
            raise FieldError(name[:80], f"{key[:80]} is given twice. Give it once.")
    if len(files["mask"]) > 1:
        raise FieldError("mask", "mask is given twice. Give it once.")
    return Body(Fields.parse(given, is_text=True), files["image"], next(iter(files["mask"]), None))


def _inline(name: str, reference: Any) -> bytes:
    url = reference.get("image_url") if isinstance(reference, dict) else None
    header, _, content = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise FieldError(name, f"{name} needs an image_url like data:image/png;base64,... This server fetches no URL.")
    try:
        return base64.b64decode("".join(content.split()), validate=True)
    except ValueError as error:
        raise FieldError(name, f"{name} is not base64 ({error}).") from error
