"""OpenAI's server-sent events for an image under way."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from anyio import to_thread
from fastapi.responses import StreamingResponse

from trt_attn.serving import encoding
from trt_attn.serving.api.errors import ApiError
from trt_attn.serving.api.fields import Fields
from trt_attn.serving.api.triton import Picture

Show = Callable[[np.ndarray], None]  # takes a preview's pixels


@dataclass(frozen=True)
class ImageEvents:
    fields: Fields
    is_edit: bool
    usage: dict[str, Any]

    def partial(self, pixels: np.ndarray, index: int) -> bytes:
        return self._event("partial_image", pixels, partial_image_index=index)

    def completed(self, picture: Picture) -> bytes:
        return self._event("completed", picture.pixels, usage=self.usage, seed=picture.seed, version=picture.version)

    def _event(self, name: str, pixels: np.ndarray, **more: Any) -> bytes:
        fields = self.fields
        kind = f"image_{'edit' if self.is_edit else 'generation'}.{name}"
        file = encoding.encode(pixels, fields.output_format, fields.output_compression)
        height, width, channels = pixels.shape
        data = {"type": kind, "created_at": int(time.time()), "size": f"{width}x{height}"}
        data |= {"quality": {"hd": "high", "standard": "auto"}.get(fields.quality, fields.quality)}
        data |= {"background": "opaque" if channels == 3 else "transparent", "output_format": fields.output_format}
        return _sent(kind, data | more | {"b64_json": base64.b64encode(file).decode()})


class EventStream(StreamingResponse):
    def __init__(self, chunks: AsyncIterator[bytes], work: asyncio.Task[list[Picture]]) -> None:
        """`work` ends when the image has been drawn or has failed, which may be long after the status was sent."""
        # The second header keeps nginx from holding the previews back.
        super().__init__(chunks, 200, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, "text/event-stream")
        self.work = work

    @classmethod
    async def start(cls, draw: Callable[[Show], Coroutine[Any, Any, list[Picture]]], events: ImageEvents) -> Self:
        """Start to draw, and return with the first event. Until then a failure is raised, and so has its own status."""
        previews = asyncio.Queue[np.ndarray | None]()  # None follows the last.
        work = asyncio.create_task(draw(previews.put_nowait))
        work.add_done_callback(lambda _: previews.put_nowait(None))
        if (first := await previews.get()) is None:
            work.result()

        async def chunks() -> AsyncIterator[bytes]:
            pixels, index = first, 0
            while pixels is not None:
                yield await to_thread.run_sync(events.partial, pixels, index)
                pixels, index = await previews.get(), index + 1
            try:
                yield await to_thread.run_sync(events.completed, work.result()[0])
            except Exception as error:
                yield _sent("error", {"type": "error", **ApiError.of(error).body()})

        return cls(chunks(), work)


def _sent(kind: str, data: dict[str, Any]) -> bytes:
    return f"event: {kind}\ndata: {json.dumps(data)}\n\n".encode()
