"""The API's routes. docs/api.md describes them."""

import asyncio
import hmac
import time
import traceback
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from trt_attn.serving.api.answers import FILES_ROUTE
from trt_attn.serving.api.errors import ApiError
from trt_attn.serving.api.events import EventStream
from trt_attn.serving.api.metrics import EDITS, GENERATIONS, VIDEOS, Metrics
from trt_attn.serving.api.service import Service
from trt_attn.serving.api.videos.routes import make_router
from trt_attn.serving.api.videos.service import Videos
from trt_attn.serving.web_pages import PageFilter


def make_app(service: Service, videos: Videos, metrics: Metrics, key: str | None, pages: PageFilter) -> FastAPI:
    app = FastAPI(openapi_url=None)

    async def authorize(request: Request) -> None:
        if key is None:
            if refusal := pages.refusal(request.headers.get("host"), request.headers.get("origin")):
                raise ApiError(403, "forbidden", refusal)
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if not (scheme.lower() == "bearer" and hmac.compare_digest(token.strip().encode(), key.encode())):
            raise ApiError(401, "invalid_api_key", "The API key is wrong or missing. Send Authorization: Bearer KEY.")

    async def measured(request: Request, route: str) -> Response:
        start = time.monotonic()
        outcome = "success"
        try:
            await authorize(request)
            response = await (videos.create(request) if route == VIDEOS else service.answer(request, route == EDITS))
        except Exception as error:
            refusal = ApiError.of(error)
            response, outcome = refusal.response(), refusal.outcome
            # These frames are in a cycle with the error, and would hold the upload until the next garbage collection.
            traceback.clear_frames(error.__traceback__)
        if isinstance(response, EventStream):
            response.work.add_done_callback(
                lambda work: metrics.record(route, _outcome(work), time.monotonic() - start)
            )
        else:
            metrics.record(route, outcome, time.monotonic() - start)
        return response

    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    async def refuse(_: Request, error: Exception) -> Response:
        return ApiError.of(error).response()

    @app.post("/v1/images/generations")
    async def generate(request: Request) -> Response:
        return await measured(request, GENERATIONS)

    @app.post("/v1/images/edits")
    async def edit(request: Request) -> Response:
        return await measured(request, EDITS)

    @app.post("/v1/videos")
    async def create_video(request: Request) -> Response:
        return await measured(request, VIDEOS)

    app.include_router(make_router(videos), dependencies=[Depends(authorize)])

    @app.get(FILES_ROUTE + "/{name}")
    def file(name: str) -> Response:
        return service.files.response(name)

    @app.get("/v1/models", dependencies=[Depends(authorize)])
    async def models() -> dict[str, Any]:
        service.check_ready()
        return {"object": "list", "data": [service.model.describe(service.name)] if service.model else []}

    @app.get("/v1/models/{name:path}", dependencies=[Depends(authorize)])
    async def model(name: str) -> dict[str, Any]:
        return service.model_named(name).describe(service.name)

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> dict[str, str]:
        return {"status": "live"}

    @app.api_route("/health/ready", methods=["GET", "HEAD"])
    async def ready() -> dict[str, str]:
        service.check_ready()
        return {"status": "ready"}

    @app.get("/metrics", dependencies=[Depends(authorize)])
    def scrape() -> Response:
        return Response(metrics.text(), media_type="text/plain; version=0.0.4")

    return app


def _outcome(work: asyncio.Task[Any]) -> str:
    if work.cancelled():
        return "unavailable"
    return ApiError.of(error).outcome if isinstance(error := work.exception(), Exception) else "success"
