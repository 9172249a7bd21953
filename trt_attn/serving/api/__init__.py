"""The OpenAI API for images and videos, in front of Triton. It runs on a thread of the process that called `serve`."""

import asyncio
import json
import logging
import shlex
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import uvicorn

from trt_attn.formats.repository import TEXT_TO_IMAGE
from trt_attn.serving.api.metrics import VIDEO_JOBS, Metrics
from trt_attn.serving.api.routes import make_app
from trt_attn.serving.api.service import Service
from trt_attn.serving.api.triton import Triton
from trt_attn.serving.api.videos.service import Videos
from trt_attn.serving.api.videos.store import Retention, Store
from trt_attn.serving.rollout import Release
from trt_attn.serving.web_pages import PageFilter

_SEND_SECONDS = 2  # past the deadline, for the last errors to leave
_KEEP_ALIVE_SECONDS = 75  # longer than a client's or a load balancer's, so that they are the ones to close


class Api:
    def __init__(
        self,
        listener: socket.socket,
        triton: dict[str, str],
        key: str | None,
        pages: PageFilter,
        scratch: Path,
        model_name: str | None,
        retention: Retention,
    ) -> None:
        """Start the API, which is live at once and ready after the first switch of `prepare`.

        `triton` has Triton's addresses, under `grpc` and `metrics`.
        """
        self._service = service = Service(Triton(triton["grpc"], triton["metrics"]), scratch, model_name)
        metrics = Metrics(service.queue, lambda: service.model.version if service.model else 0, triton["metrics"])
        self._videos = Videos(service, partial(metrics.record, VIDEO_JOBS))
        self._store_of = partial(Store.of_server, key=key, retention=retention)
        config = uvicorn.Config(
            make_app(service, self._videos, metrics, key, pages),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=logging.ERROR,
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._loop = asyncio.new_event_loop()
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Otherwise a small answer waits 40 ms.
        self._thread = threading.Thread(target=self._run, args=(listener,), name="trt-attn API", daemon=True)
        self._thread.start()

    def _run(self, listener: socket.socket) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._server.serve([listener]))

    def open_videos(self, home: Path) -> None:
        """Answer for the video jobs of the model in the folder `home`. Call this before `prepare`."""
        self._videos.open(self._store_of(home))

    def prepare(self, release: Release) -> Callable[[], None]:
        """Get ready for `release`. Returns the function that switches to it, to call once Triton has loaded it."""
        model = None
        if TEXT_TO_IMAGE in release.sources:
            from trt_attn.serving.api.model import ImageModel  # This imports diffusers, which takes seconds.

            model = ImageModel(release)
            if model.videos:
                self._videos.jobs.store.create()

        def switch() -> None:
            instances = self._service.triton.instances(release.version) if model else 0
            self._on_loop(lambda: self._service.serve(model, instances))
            if model and model.videos:
                self._on_loop(self._videos.jobs.start)

        return switch

    def _on_loop(self, call: Callable[[], None]) -> None:
        """Run `call` on the event loop. Returns once it has run, or the loop has ended."""
        done = threading.Event()
        with suppress(RuntimeError):  # The loop is closed.
            self._loop.call_soon_threadsafe(call)
            self._loop.call_soon_threadsafe(done.set)
        while self._thread.is_alive() and not done.wait(0.1):
            pass

    def example(self, address: str, key_variable: str | None) -> str | None:
        """Shell commands that save an image or a video, or None if the served version makes neither."""
        if (model := self._service.model) is None:
            return None
        key = f' -H "Authorization: Bearer ${key_variable}"' if key_variable else ""
        if model.videos:
            parts = ["prompt=a lighthouse at dusk", *(["input_reference=@input.png"] if model.needs_image else [])]
            form = shlex.join(word for part in parts for word in ("-F", part))
            url = f"http://{address}/v1/videos"
            content = shlex.quote(f"{url}/ID/content")
            return f"curl -fsS {shlex.quote(url)}{key} {form}\ncurl -fsS {content}{key} -o video.mp4  # once it is done"
        if model.needs_image:
            parts = [
                "image=@input.png",
                *(["mask=@mask.png"] if model.needs_mask else []),
                "prompt=a lighthouse at dusk",
            ]
            route = "edits"
            body = [word for part in parts for word in ("-F", part)]
        else:
            prompt = json.dumps({"prompt": "a lighthouse at dusk"})
            route = "generations"
            body = ["-H", "Content-Type: application/json", "-d", prompt]
        url = shlex.quote(f"http://{address}/v1/images/{route}")
        return f"curl -fsS {url}{key} -H 'Accept: image/png' -o image.png {shlex.join(body)}"

    def stop(self, deadline: float, has_crashed: bool = False) -> None:
        """Refuse new requests, and finish the accepted ones. Those not drawn by `deadline` get 503.

        Videos that wait, or that are not done by then, stay on disk for the next server. If Triton `has_crashed`,
        that counts against the running ones.
        """
        self._service.stopping = True
        self._on_loop(partial(self._videos.stop, has_crashed))
        try:
            while self._service.queue.admitted and time.monotonic() < deadline and self._thread.is_alive():
                time.sleep(0.02)
            self._close()
            self._thread.join(deadline - time.monotonic())  # An answer leaves the queue before it is encoded and sent.
        finally:
            self._close()
            self._thread.join(_SEND_SECONDS)
            self._server.force_exit = True
            self._service.triton.close()

    def _close(self) -> None:
        """Cancel the unfinished requests. The API's thread then ends with its last connection."""
        self._on_loop(self._service.out_of_time.set)
        self._server.should_exit = True
