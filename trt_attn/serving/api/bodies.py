"""Reads a request's body, up to a limit. It never fetches anything."""

import base64
import json
import re
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import Any

import anyio
from fastapi import Request
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, Headers, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from trt_attn.errors import InputError
from trt_attn.serving import uploads
from trt_attn.serving.api.errors import ApiError
from trt_attn.serving.api.fields import Fields
from trt_attn.serving.refusals import FieldError

_MAX_TEXT_BYTES, _MAX_FORM_FIELDS, _READ_SECONDS = 256 * 1024, 128, 120
_PIECE = 2**18  # characters of base64, a multiple of 4
_FORM_KEY = re.compile(r"(.*?)(?:\[(.*)\])?", re.DOTALL)  # name, name[] or name[key]


@dataclass(frozen=True)
class Body:
    fields: Fields
    images: list[bytes] = field(default_factory=list)
    mask: bytes | None = None


async def read_generation(request: Request) -> Body:
    return Body(Fields.parse(_json([each async for each in _chunks(request, _MAX_TEXT_BYTES)]), is_text=False))


async def read_edit(request: Request) -> Body:
    """A form with files, or JSON with `data:` URLs."""
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        body = await _form(request)
    else:
        chunks = [each async for each in _chunks(request, uploads.MAX_BYTES)]
        body = await anyio.to_thread.run_sync(_from_json, chunks)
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


def _json(chunks: list[bytes]) -> dict[str, Any]:
    try:
        content = json.loads(b"".join(chunks))
    except (ValueError, RecursionError) as error:
        raise InputError(f'The body is not JSON ({error}). Send an object, like {{"prompt": "a boat"}}.') from error
    if not isinstance(content, dict):
        raise InputError('The body is not a JSON object. Send one, like {"prompt": "a boat"}.')
    return content


def _from_json(chunks: list[bytes]) -> Body:
    given = _json(chunks)
    images, mask = given.pop("images", None) or [], given.pop("mask", None)
    if "image" in given or not isinstance(images, list):
        raise FieldError("images", 'In JSON, send "images": [{"image_url": "data:..."}]. Or send a form with files.')
    return Body(
        Fields.parse(given, is_text=False),
        [_inline("images", each) for each in images],
        None if mask is None else _inline("mask", mask),
    )


async def _form(request: Request) -> Body:
    limits = {"max_files": uploads.MAX_IMAGES + 1, "max_fields": _MAX_FORM_FIELDS, "max_part_size": _MAX_TEXT_BYTES}
    # Latin-1 keeps the bytes. Starlette would fall back to it silently, and garble a prompt that is not UTF-8.
    headers = Headers({"content-type": f"{request.headers['content-type']}; charset=latin-1"})
    try:
        form = await MultiPartParser(headers, _chunks(request, uploads.MAX_BYTES), **limits).parse()
    except (MultiPartException, FormParserError) as error:
        raise InputError(f"Cannot read the form: {error}") from error
    try:
        return await _from_form(form)
    finally:
        await form.close()


async def _from_form(form: FormData) -> Body:
    given: dict[str, Any] = {}
    files: dict[str, list[bytes]] = {"image": [], "mask": []}
    for item in form.multi_items():
        key, value = _as_utf8(item[0]), _as_utf8(item[1]) if isinstance(item[1], str) else item[1]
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


def _as_utf8(latin1: str) -> str:
    """A byte that is not UTF-8 becomes half of a surrogate pair, which is refused with its field's name."""
    return latin1.encode("latin-1", "replace").decode(errors="surrogateescape")


def _inline(name: str, reference: Any) -> bytes:
    url = reference.get("image_url") if isinstance(reference, dict) else None
    header, _, content = url.partition(",") if isinstance(url, str) else ("", "", "")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise FieldError(name, f"{name} needs an image_url like data:image/png;base64,... This server fetches no URL.")
    try:
        compact = "".join("".join(piece.split()) for piece in _pieces(content))
        return b"".join(base64.b64decode(piece, validate=True) for piece in _pieces(compact))
    except ValueError as error:
        raise FieldError(name, f"{name} is not base64 ({error}).") from error


def _pieces(text: str) -> Iterator[str]:
    """One call on the whole text would hold the GIL, and with it every other request."""
    return (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
