"""A request's way through the API: checked, queued, drawn and answered."""

import asyncio
import secrets
from collections.abc import Coroutine
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from anyio import CapacityLimiter, to_thread
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from trt_attn.formats.repository import TEXT_TO_IMAGE
from trt_attn.serving.api import answers, bodies
from trt_attn.serving.api.errors import ApiError, unavailable
from trt_attn.serving.api.fields import Fields
from trt_attn.serving.api.queue import Queue
from trt_attn.serving.api.triton import Picture, QueueFull, Triton
from trt_attn.serving.refusals import FieldError

if TYPE_CHECKING:
    from trt_attn.serving.api.model import ImageModel

_SEED_BITS = 48  # JavaScript rounds a number of over 53.
_DECODERS = 2  # An upload at the limit takes 200 MB for each copy of its pixels.
_T = TypeVar("_T")
_STOPPING = "The server is stopping. Send the request to another, or again later."


class Service:
    """Belongs to the event loop."""

    def __init__(self, triton: Triton, scratch: Path) -> None:
        self.triton, self.queue, self.files = triton, Queue(), answers.Files(scratch / "images")
        self.model: ImageModel | None = None
        self.started = self.stopping = False
        self.out_of_time = asyncio.Event()
        self._decoders = CapacityLimiter(_DECODERS)

    def serve(self, model: "ImageModel | None", instances: int) -> None:
        self.model, self.started = model, True
        if model:
            self.queue.resize(model.max_queue, instances)

    def check_ready(self) -> None:
        if self.stopping or not self.started:
            raise unavailable(_STOPPING if self.stopping else "The server is loading its models.")

    def model_named(self, name: str | None) -> "ImageModel":
        self.check_ready()
        if self.model is None:
            message = f"This version has no {TEXT_TO_IMAGE} model. Deploy it with its pipeline."
        elif name not in (None, TEXT_TO_IMAGE):
            message = f"There is no model {str(name)[:80]!r}. Use {TEXT_TO_IMAGE!r}, or leave it out."
        else:
            return self.model
        raise ApiError(404, "model_not_found", message, "model")

    async def answer(self, request: Request, is_edit: bool) -> Response:
        self.model_named(None)
        with ExitStack() as held:
            if is_edit:  # Its body is large, so it needs a place before it is read.
                held.enter_context(self.queue.place())
            body = await self._while_wanted((bodies.read_edit if is_edit else bodies.read_generation)(request))
            model, wants_image = self.model_named(body.fields.model), _wants_image(request, body.fields)
            if not is_edit:  # Before the check, so that a burst is refused without being tokenized.
                held.enter_context(self.queue.place())
            inputs, arguments = model.check(body)
            if is_edit:
                decoding = to_thread.run_sync(model.check_pixels, arguments, limiter=self._decoders)
                await self._while_wanted(decoding)
            pictures = await self._while_wanted(self._draw(inputs, body.fields), request)
        if wants_image:
            return await to_thread.run_sync(answers.as_image, pictures[0], body.fields)
        return await to_thread.run_sync(answers.as_json, pictures, body.fields, self.files, str(request.base_url))

    async def _draw(self, inputs: dict[str, Any], fields: Fields) -> list[Picture]:
        """All by one version: if it changes on the way, the earlier ones are drawn again."""
        first = secrets.randbits(_SEED_BITS) if fields.seed is None else fields.seed
        seeds, drawn = range(first, first + fields.n), dict[int, Picture]()
        async with self.queue.turn():
            while missing := [seed for seed in seeds if seed not in drawn]:
                try:
                    newest = await self.triton.draw(inputs, missing[0])
                except QueueFull as error:
                    raise self.queue.full() from error
                drawn = {each.seed: each for each in (*drawn.values(), newest) if each.version == newest.version}
        return [drawn[seed] for seed in seeds]

    async def _while_wanted(self, work: Coroutine[Any, Any, _T], request: Request | None = None) -> _T:
        """Cancels it if the server can wait no longer, or if the client of a `request` whose body is read leaves."""
        working = asyncio.create_task(work)
        left: asyncio.Future[Any] = asyncio.ensure_future(request.receive()) if request else asyncio.Future()
        tasks: list[asyncio.Future[Any]] = [working, left, asyncio.create_task(self.out_of_time.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if working in done:
            return working.result()
        raise ClientDisconnect if left in done else unavailable(_STOPPING)


def _wants_image(request: Request, fields: Fields) -> bool:
    """Whether the client asks for the bare file, which spares a shell script JSON and base64."""
    accepted = request.headers.get("accept", "").strip().lower()
    if not accepted.startswith("image/") or "," in accepted:
        return False
    if accepted not in ("image/*", f"image/{fields.output_format}"):
        raise FieldError("output_format", f"output_format is {fields.output_format}, but Accept is {accepted[:80]}.")
    for name, value in {"n": 1, "response_format": "b64_json"}.items():
        if getattr(fields, name) != value:
            raise FieldError(name, f"With Accept: {accepted}, the answer is one file. Leave {name} out.")
    return True
