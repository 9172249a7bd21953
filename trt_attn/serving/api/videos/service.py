"""A request for a video: received, checked, and made into a job."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyio import to_thread
from fastapi import Request, Response
from fastapi.responses import JSONResponse

from trt_attn.formats.video_job import VideoJob, VideoRequest
from trt_attn.serving import spool
from trt_attn.serving.api.errors import ApiError, unavailable
from trt_attn.serving.api.service import Service, random_seed
from trt_attn.serving.api.triton import QueueFull
from trt_attn.serving.api.videos import fields as video_fields
from trt_attn.serving.api.videos.fields import VideoFields
from trt_attn.serving.api.videos.jobs import Jobs, OnEnd
from trt_attn.serving.api.videos.store import Store
from trt_attn.serving.refusals import FieldError, blaming
from trt_attn.serving.uploads import Upload
from trt_attn.sizes import Size

if TYPE_CHECKING:
    from trt_attn.serving.video_generator import VideoGenerator


class Videos:
    """The videos' side of `Service`, whose queue and limits on uploads it shares."""

    def __init__(self, service: Service, on_end: OnEnd) -> None:
        self._service, self._on_end = service, on_end
        self._jobs: Jobs | None = None

    @property
    def jobs(self) -> Jobs:
        """Raises ApiError until the server knows its model's folder, by which it finds its jobs."""
        if self._jobs is None:
            raise unavailable("The server is loading its models.")
        return self._jobs

    def open(self, store: Store) -> None:
        self._jobs = Jobs(store, self._service.queue, self._make, self._service.spool, self._on_end)

    def stop(self, has_crashed: bool) -> None:
        if self._jobs:
            self._jobs.stop(has_crashed)

    async def create(self, request: Request) -> Response:
        service = self._service
        self._generator(None)
        fields, checked, reference = await service.while_wanted(self._check(request))
        service.check_ready()
        seconds = f"{fields.seconds or checked.frames / checked.fps:.3g}"
        job = await self.jobs.submit(reference, model=service.name, seconds=seconds, request=checked)
        return JSONResponse(describe(job))

    def _generator(self, model_name: str | None) -> "VideoGenerator":
        if (generator := self._service.model_named(model_name).videos) is None:
            raise ApiError(404, "model_not_found", "This model makes no videos. Use /v1/images/generations.", "model")
        return generator

    async def _check(self, request: Request) -> tuple[VideoFields, VideoRequest, bytes | None]:
        service = self._service
        with service.uploads.room() as arrival:
            await service.uploads.receive(request, arrival)
            async with service.parsing:
                body = await video_fields.parse(arrival.take(), request.headers.get("content-type", ""))
            fields, generator = body.fields, self._generator(body.fields.model)
            upload = generator.open_reference(body.reference)
            lora = service.model_named(None).check_loras(fields)
            with fields.under_clients_names():
                checked = _with_defaults(fields, generator, upload, lora.decode())
                generator.video_arguments(checked)
            if upload:
                await to_thread.run_sync(upload.check_pixels, limiter=service.decoder)
        return fields, checked, body.reference

    async def _make(self, folder: Path) -> int:
        service = self._service
        if service.model is None:
            raise ApiError(404, "model_not_found", "The served version has no pipeline, so it makes no videos.")
        try:
            response = await service.triton.infer({"prompt": b"-"}, {spool.VIDEO: folder.name}, ["version"])
        except QueueFull as error:
            raise service.queue.full() from error
        return int(response.model_version)


def _with_defaults(fields: VideoFields, generator: "VideoGenerator", upload: Upload | None, lora: str) -> VideoRequest:
    """Settle all that the job reports while it waits: its size, its length and its seed."""
    size = Size(**sides) if (sides := fields.sides()) else generator.size_for(upload)
    fps = fields.fps or generator.video.fps
    frames = fields.num_frames or generator.frames
    if fields.seconds:
        frames = generator.video.nearest_frames(fields.seconds * fps)
        if fields.num_frames not in (None, frames):
            problem = f"{fields.seconds:g} seconds at {fps:g} fps are {frames} frames, not {fields.num_frames}"
            raise FieldError("seconds", f"{problem}. Give only one of seconds and num_frames.")
        if frames - fields.seconds * fps > generator.video.frame_step:
            raise FieldError("seconds", f"The model's shortest video has {frames / fps:.3g} seconds. Ask for more.")
        with blaming("seconds"):
            generator.check_frames(frames)
    return VideoRequest(
        prompt=fields.prompt,
        width=size.width,
        height=size.height,
        frames=frames,
        fps=fps,
        seed=random_seed() if fields.seed is None else fields.seed,
        steps=fields.steps,
        guidance=fields.guidance,
        guidance_2=fields.guidance_scale_2,
        flow_shift=fields.flow_shift,
        negative_prompt=fields.negative_prompt or None,  # Forms and user interfaces send an empty one for none.
        lora=lora,
        skips_steps=not fields.is_high_quality,
    )


def describe(job: VideoJob) -> dict[str, Any]:
    """OpenAI's video object, with what repeats the video and the version that made it."""
    request = job.request
    kept = {
        "id",
        "model",
        "status",
        "progress",
        "seconds",
        "created_at",
        "completed_at",
        "expires_at",
        "error",
        "version",
    }
    return {
        "object": "video",
        **job.model_dump(include=kept),
        "prompt": request.prompt,
        "size": str(Size(request.width, request.height)),
        "remixed_from_video_id": None,
        "num_frames": request.frames,
        "fps": request.fps,
        "seed": request.seed,
    }
