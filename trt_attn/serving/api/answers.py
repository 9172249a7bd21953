"""From pictures to a response, and the files behind `response_format: url`."""

import base64
import secrets
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse

from trt_attn.serving import encoding
from trt_attn.serving.api import names
from trt_attn.serving.api.errors import ApiError
from trt_attn.serving.api.fields import Fields
from trt_attn.serving.api.triton import Picture

FILES_ROUTE = "/v1/images/files"
_KEPT_SECONDS, _KEPT_BYTES = 3600, 2**30


class Files:
    """The images behind URLs. As with OpenAI's, a name cannot be guessed, needs no key, and lasts an hour."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._kept: dict[str, tuple[float, int]] = {}  # each file's expiry time and size, oldest first
        self._bytes = 0
        folder.mkdir()

    def add(self, content: bytes, suffix: str) -> str:
        name = f"{secrets.token_urlsafe(24)}.{suffix}"
        with self._lock:
            (self._folder / name).write_bytes(content)
            self._kept[name] = time.monotonic() + _KEPT_SECONDS, len(content)
            self._bytes += len(content)
            self._expire()
        return name

    def response(self, name: str) -> Response:
        with self._lock:
            self._expire()
            if name not in self._kept:
                raise ApiError(404, "not_found", "There is no such image. Its URL may have expired.")
            return Response((self._folder / name).read_bytes(), media_type=f"image/{name.rpartition('.')[2]}")

    def _expire(self) -> None:
        while self._kept:
            name, (expires, size) = next(iter(self._kept.items()))
            if self._bytes <= _KEPT_BYTES and time.monotonic() < expires:
                return
            (self._folder / name).unlink(missing_ok=True)
            del self._kept[name]
            self._bytes -= size


def as_image(picture: Picture, fields: Fields) -> Response:
    headers = {"Trt-Attn-Seed": str(picture.seed), "Trt-Attn-Version": str(picture.version)}
    return Response(_encoded(picture, fields), headers=headers, media_type=f"image/{fields.output_format}")


def as_json(pictures: Sequence[Picture], fields: Fields, files: Files, base_url: str, model: str) -> Response:
    # A client of DALL-E that names no format expects a URL, and one of any later model expects base64.
    has_url = fields.response_format == "url" or (fields.response_format is None and names.is_dall_e(fields.model))
    data: list[dict[str, Any]] = []
    for picture in pictures:
        content = _encoded(picture, fields)
        image: dict[str, Any] = {"seed": picture.seed}
        if has_url:
            image["url"] = f"{base_url.rstrip('/')}{FILES_ROUTE}/{files.add(content, fields.output_format)}"
        if fields.response_format != "url":
            image["b64_json"] = base64.b64encode(content).decode()
        data.append(image)
    height, width, _ = pictures[0].pixels.shape
    version = pictures[0].version
    body = {"created": int(time.time()), "model": model, "version": version}
    body |= {"size": f"{width}x{height}", "output_format": fields.output_format, "data": data}
    return JSONResponse(body, headers={"Trt-Attn-Version": str(version)})


def _encoded(picture: Picture, fields: Fields) -> bytes:
    return encoding.encode(picture.pixels, fields.output_format, fields.output_compression)
