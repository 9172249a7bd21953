"""The bundle of any module, on Triton's Python backend. Such a repository's model.py imports it from here."""

from typing import Any

from trt_attn.backends.choice import choose
from trt_attn.backends.signature import measure_module
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.repository import BUNDLE
from trt_attn.serving import python_backend
from trt_attn.serving.python_backend import Result


class TritonPythonModel(python_backend.Model):
    def initialize(self, arguments: dict[str, str]) -> None:
        super().initialize(arguments)
        bundle = Bundle.open(self.folder / BUNDLE)
        self.guards = bundle.manifest.source.guards
        backend = choose(bundle, self.deployment.runtime, self.runtime_device, self.deployment.cuda_graph)
        self.engine_limits = backend.limits()
        self.runner = backend.open(bundle.shared_model)

    def run(self, requests: list[Any]) -> list[Result]:
        return [self._result(request) for request in requests]

    def _result(self, request: Any) -> Result:
        """Run one request. Inputs and outputs may hold infinities, since a module may use them, as in a mask."""
        try:
            feed = python_backend.inputs_of(request)
            dimensions = measure_module(self.deployment.inputs, feed, self.guards)
            if self.engine_limits:
                self.engine_limits.check(dimensions)
            return self.runner.infer(feed)
        except Exception as error:
            return error
