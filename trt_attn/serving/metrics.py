"""True counts for Triton's metrics port. Triton's own counters take every answer of a Python model as a success."""

import triton_python_backend_utils as triton

from trt_attn.serving.protocol import SECONDS_BUCKETS

OUTCOMES = ("success", "invalid", "cancelled", "error")


class ModelMetrics:
    def __init__(self, model: str, version: str) -> None:
        kinds = triton.MetricFamily
        labels = {"model": model, "version": version}
        # A family must outlive its metrics.
        self._families = requests, seconds, steps = (
            triton.MetricFamily(
                "trt_attn_model_requests_total", "Requests that a model ran, by outcome", kinds.COUNTER
            ),
            triton.MetricFamily("trt_attn_model_seconds", "Running time of successful requests", kinds.HISTOGRAM),
            triton.MetricFamily("trt_attn_model_steps_total", "Runs of a pipeline's transformer", kinds.COUNTER),
        )
        self._requests = {outcome: requests.Metric(labels=labels | {"outcome": outcome}) for outcome in OUTCOMES}
        self._seconds = seconds.Metric(labels=labels, buckets=list(SECONDS_BUCKETS))
        self._steps = steps.Metric(labels=labels)

    def count_step(self) -> None:
        self._steps.increment(1)

    def record(self, outcome: str, seconds: float) -> None:
        self._requests[outcome].increment(1)
        if outcome == "success":
            self._seconds.observe(seconds)
