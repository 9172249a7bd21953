"""A request's way through the API: received, checked, queued, drawn and answered."""

import asyncio
import secrets
from collections.abc import Coroutine
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from anyio import CapacityLimiter, Lock, to_thread
from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from trt_attn.formats.repository import TEXT_TO_IMAGE
from trt_attn.serving import protocol, spool, uploads
from trt_attn.serving.api import answers, bodies, names
from trt_attn.serving.api.arrivals import Arrivals
from trt_attn.serving.api.errors import ApiError, unavailable
from trt_attn.serving.api.events import EventStream, ImageEvents, Show
from trt_attn.serving.api.fields import Fields
from trt_attn.serving.api.queue import Queue
from trt_attn.serving.api.triton import Picture, QueueFull, Triton
from trt_attn.serving.refusals import FieldError

if TYPE_CHECKING:
    from trt_attn.serving.api.model import ImageModel

_SEED_BITS = 48  # JavaScript rounds a number of over 53 bits.
_PREVIEW_POLL_SECONDS = 0.02
_T = TypeVar("_T")
_STOPPING = "The server is stopping. Send the request to another, or again later."


@dataclass
class _CheckedRequest:
    body: bodies.Body
    inputs: dict[str, Any]  # Triton's, less the seed and the files
    version: int  # that it was checked against
    usage: dict[str, Any]
    wants_image: bool

    @classmethod
    def of(cls, request: Request, body: bodies.Body, model: "ImageModel") -> tuple["_CheckedRequest", dict[str, Any]]:
        """The request, and the pipeline's arguments. Raises FieldError or ApiError."""
        wants_image = _wants_image(request, body.fields)
        inputs, arguments = model.check(body)
        return cls(body, inputs, model.version, model.usage(arguments), wants_image), arguments


class Service:
    """Handles the API's requests. Use it only on the event loop."""

    def __init__(self, triton: Triton, scratch: Path, model_name: str | None) -> None:
        self.triton = triton
        self.name = model_name or TEXT_TO_IMAGE  # in answers
        self.queue = Queue()
        self.files = answers.Files(scratch / "images")
        self.spool = scratch / spool.FOLDER
        self.model: ImageModel | None = None
        self.started = self.stopping = False
        self.out_of_time = asyncio.Event()
        # Generations, edits and the queue have separate limits, so that filling one does not block the others.
        self._generations = Arrivals(bodies.MAX_TEXT_BYTES, most_total_bytes=32 * 2**20, most_requests=2048)
        self.uploads = Arrivals(uploads.MAX_BYTES, most_total_bytes=3 * uploads.MAX_BYTES, most_requests=256)
        # One at a time: parsing copies a body, and an image at the limit takes 200 MB for each copy of its pixels.
        self.parsing = Lock()
        self.decoder = CapacityLimiter(1)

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
        elif name is not None and not names.is_name_of(name, [self.name, *self.model.names]):
            message = f"There is no model {name[:80]!r}. Use {self.name!r}, or serve with that --model-name."
        else:
            return self.model
        raise ApiError(404, "model_not_found", message, "model")

    async def answer(self, request: Request, is_edit: bool) -> Response:
        self.model_named(None)
        checked = await self.while_wanted((self._check_edit if is_edit else self._check_generation)(request))
        self.check_ready()
        fields = checked.body.fields
        if fields.stream:
            events = ImageEvents(fields, is_edit, checked.usage)
            return await EventStream.start(partial(self._queued, checked, request), events)
        pictures = await self._queued(checked, request)
        if checked.wants_image:
            return await to_thread.run_sync(answers.as_image, pictures[0], fields)
        return await to_thread.run_sync(answers.as_json, pictures, fields, self.files, str(request.base_url), self.name)

    async def _check_generation(self, request: Request) -> _CheckedRequest:
        with self._generations.room() as arrival:
            await self._generations.receive(request, arrival)
            body = bodies.parse_generation(arrival.take())
        return _CheckedRequest.of(request, body, self.model_named(body.fields.model))[0]

    async def _check_edit(self, request: Request) -> _CheckedRequest:
        with self.uploads.room() as arrival:
            await self.uploads.receive(request, arrival)
            async with self.parsing:
                body = await bodies.parse_edit(arrival.take(), request.headers.get("content-type", ""))
            model = self.model_named(body.fields.model)
            checked, arguments = _CheckedRequest.of(request, body, model)
            await to_thread.run_sync(model.check_pixels, arguments, limiter=self.decoder)
        return checked

    async def _queued(self, checked: _CheckedRequest, request: Request, show: Show | None = None) -> list[Picture]:
        """Take a place in the queue, and draw when the turn comes. `show` gets any previews."""
        fields = checked.body.fields
        parameters: dict[str, str | int] = {protocol.CHECKED_VERSION: checked.version}
        with self.queue.place(checked.body.upload_bytes), ExitStack() as files:
            if checked.body.images:
                folder = files.enter_context(spool.subfolder(self.spool))
                await to_thread.run_sync(spool.write, folder, checked.body.images, checked.body.mask)
                checked.body = bodies.Body(fields)  # This frees the upload.
                parameters[spool.UPLOADS] = folder.name
            if not (show and fields.partial_images):
                return await self.while_wanted(self._draw(checked.inputs, fields, parameters), request)
            previews = files.enter_context(spool.subfolder(self.spool))
            parameters |= {spool.PREVIEWS: previews.name, protocol.PREVIEW_COUNT: fields.partial_images}
            drawing = self.while_wanted(self._draw(checked.inputs, fields, parameters), request)
            return await _showing_previews(asyncio.create_task(drawing), previews, show)

    async def _draw(self, inputs: dict[str, Any], fields: Fields, parameters: dict[str, str | int]) -> list[Picture]:
        """Draw all pictures with one version: if the version changes on the way, the earlier ones are drawn again."""
        first = random_seed() if fields.seed is None else fields.seed
        seeds = range(first, first + fields.n)
        drawn = dict[int, Picture]()
        async with self.queue.turn():
            while missing := [seed for seed in seeds if seed not in drawn]:
                try:
                    newest = await self.triton.draw(inputs, missing[0], parameters)
                except QueueFull as error:
                    raise self.queue.full() from error
                drawn = {seed: picture for seed, picture in drawn.items() if picture.version == newest.version}
                drawn[newest.seed] = newest
        return [drawn[seed] for seed in seeds]

    async def while_wanted(self, work: Coroutine[Any, Any, _T], request: Request | None = None) -> _T:
        """Await `work`, but cancel it if the server can wait no longer, or if the client of `request` leaves.

        The body of `request` must already have been read.
        """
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


def random_seed() -> int:
    return secrets.randbits(_SEED_BITS)


async def _showing_previews(drawing: asyncio.Task[_T], folder: Path, show: Show) -> _T:
    """Await `drawing`, and show each preview that appears in `folder` meanwhile."""
    shown = 0
    try:
        while True:
            is_done, _ = await asyncio.wait([drawing], timeout=_PREVIEW_POLL_SECONDS)
            while (pixels := spool.read_preview(folder, shown)) is not None:
                show(pixels)
                shown += 1
            if is_done:
                return drawing.result()
    finally:
        drawing.cancel()


def _wants_image(request: Request, fields: Fields) -> bool:
    """Whether the client asks for the bare file, which spares a shell script JSON and base64."""
    accepted = request.headers.get("accept", "").strip().lower()
    if not accepted.startswith("image/") or "," in accepted:
        return False
    if accepted not in ("image/*", f"image/{fields.output_format}"):
        raise FieldError("output_format", f"output_format is {fields.output_format}, but Accept is {accepted[:80]}.")
    allowed: dict[str, list[object]] = {"n": [1], "response_format": [None, "b64_json"], "stream": [False]}
    for name, values in allowed.items():
        if getattr(fields, name) not in values:
            raise FieldError(name, f"With Accept: {accepted}, the answer is one file. Leave {name} out.")
    return True
