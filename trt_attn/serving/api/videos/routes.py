"""The routes under /v1/videos, apart from the one that creates a job. docs/video.md describes them."""

from itertools import islice
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from trt_attn.formats.video_job import VideoJob
from trt_attn.serving.api.errors import ApiError
from trt_attn.serving.api.videos.service import Videos, describe
from trt_attn.serving.api.videos.store import THUMBNAIL, VIDEO, is_id
from trt_attn.serving.refusals import FieldError

_PAGE, _LARGEST_PAGE = 20, 100
_VARIANTS = {"video": (VIDEO, "video/mp4"), "thumbnail": (THUMBNAIL, "image/webp")}


def make_router(videos: Videos) -> APIRouter:
    """FastAPI runs a plain function on a thread, where it may wait for the disk."""
    router = APIRouter(prefix="/v1/videos")

    def stored(video_id: str) -> VideoJob:
        if (job := videos.jobs.store.read(video_id)) is None:
            raise _not_found()
        return job

    @router.get("")
    def page(request: Request) -> dict[str, Any]:
        after, order = request.query_params.get("after") or None, request.query_params.get("order", "desc")
        limit = request.query_params.get("limit", str(_PAGE))
        if limit not in map(str, range(1, _LARGEST_PAGE + 1)):
            raise _bad("limit", limit, f"1 to {_LARGEST_PAGE}")
        if order not in ("asc", "desc"):
            raise _bad("order", order, "asc or desc")
        if after and not is_id(after):
            raise _bad("after", after, "a video's id")
        jobs = list(islice(videos.jobs.store.jobs(after, newest_first=order == "desc"), int(limit) + 1))
        data = list(map(describe, jobs[: int(limit)]))
        ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
        return {"object": "list", "data": data, **ends, "has_more": len(jobs) > len(data)}

    @router.get("/{video_id}")
    def retrieve(video_id: str) -> dict[str, Any]:
        return describe(stored(video_id))

    @router.get("/{video_id}/content")
    def content(video_id: str, variant: str = "video") -> Response:
        if variant not in _VARIANTS:
            raise _bad("variant", variant, " or ".join(_VARIANTS))
        job = stored(video_id)
        if job.error:
            raise ApiError(400, "video_failed", f"The video failed: {job.error.message}")
        if not job.is_finished:
            raise ApiError(404, "video_not_ready", f"The video is {job.status}. Poll until it is completed.")
        name, media_type = _VARIANTS[variant]
        file = videos.jobs.store.path(job.id) / name
        headers = {"Trt-Attn-Seed": str(job.request.seed), "Trt-Attn-Version": str(job.version)}
        try:
            status = file.stat()
        except FileNotFoundError as error:
            raise _not_found() from error
        return FileResponse(
            file, headers=headers, media_type=media_type, filename=job.id + file.suffix, stat_result=status
        )

    @router.delete("/{video_id}")
    async def delete(video_id: str) -> dict[str, Any]:
        if not await videos.jobs.delete(video_id):
            raise _not_found()
        return {"id": video_id, "object": "video.deleted", "deleted": True}

    return router


def _not_found() -> ApiError:
    return ApiError(404, "not_found", "There is no such video. It may have expired or been deleted.")


def _bad(name: str, value: str, expected: str) -> ApiError:
    return ApiError.of(FieldError(name, f"{name} is {value[:80]!r}, expected {expected}."))
