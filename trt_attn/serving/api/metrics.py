"""The API's metrics for Prometheus, followed by Triton's, whose port may be out of the scraper's reach."""

from collections.abc import Callable

import prometheus_client as prometheus

from trt_attn.serving import network
from trt_attn.serving.api.errors import OUTCOMES
from trt_attn.serving.api.queue import Queue
from trt_attn.serving.protocol import SECONDS_BUCKETS

ROUTES = GENERATIONS, EDITS, VIDEOS, VIDEO_JOBS = "generations", "edits", "videos", "video_jobs"
_COUNTS_FAILURES_TOO = b"nv_inference_request_success"


class Metrics:
    def __init__(self, queue: Queue, version: Callable[[], int], triton_address: str) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        self._triton_address = triton_address
        labels = "route", "outcome"
        self._requests = prometheus.Counter("trt_attn_api_requests", "Requests and jobs", labels, registry=registry)
        self._seconds = prometheus.Histogram(
            "trt_attn_api_seconds", "From a request to its answer", labels, registry=registry, buckets=SECONDS_BUCKETS
        )
        for name, meaning, value in (
            ("queue_length", "Requests that wait", lambda: queue.admitted - queue.running),
            ("running", "Requests that Triton is working on", lambda: queue.running),
            ("version", "The version that makes images, or 0", version),
        ):
            prometheus.Gauge(f"trt_attn_api_{name}", meaning, registry=registry).set_function(value)
        for route in ROUTES:
            for outcome in OUTCOMES:  # A rate needs the zero from before the first request.
                self._requests.labels(route, outcome)

    def record(self, route: str, outcome: str, seconds: float) -> None:
        self._requests.labels(route, outcome).inc()
        self._seconds.labels(route, outcome).observe(seconds)

    def text(self) -> bytes:
        """The API's metrics and then Triton's, as Prometheus text. Blocks while it fetches Triton's."""
        lines = (network.get(self._triton_address, "/metrics") or b"").splitlines(keepends=True)
        triton_text = b"".join(line for line in lines if _COUNTS_FAILURES_TOO not in line)
        return prometheus.generate_latest(self._registry) + triton_text
