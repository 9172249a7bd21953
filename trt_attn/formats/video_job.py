"""The record of a job of the videos API, which outlasts the server that accepted it."""

from typing import ClassVar, Literal

from trt_attn.formats.schema import Document, Schema


class VideoRequest(Schema):
    """What to make. A setting that is None is left to the version that makes the video."""

    prompt: str
    width: int
    height: int
    frames: int
    fps: float
    seed: int
    steps: int | None = None
    guidance: float | None = None
    guidance_2: float | None = None  # for Wan 2.2's second transformer
    flow_shift: float | None = None
    negative_prompt: str | None = None
    lora: str = ""  # `NAME[:SCALE],...`
    skips_steps: bool = True  # as deployed


class JobError(Schema):
    code: str
    message: str


class VideoJob(Document):
    HEADER: ClassVar = {"format": "trt-attn-video-job", "format_version": 1}

    id: str
    model: str
    seconds: str
    request: VideoRequest
    created_at: int  # in Unix time, like the two below
    completed_at: int | None = None
    expires_at: int | None = None
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0  # in percent
    starts: int = 0  # Those that a server stopped cleanly do not count.
    version: int | None = None  # that made the video
    error: JobError | None = None

    @property
    def is_finished(self) -> bool:
        return self.status in ("completed", "failed")
