"""The model `transformer`, which may be any module, on Triton's Python backend. Its model.py imports it from here.

Beside a `text_to_image`, which holds the weights, it stays an empty process until a client calls it.
"""

import json
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trt_attn.serving.stored import ON_DEMAND, StoredVersion

if TYPE_CHECKING:
    from trt_attn.serving.tensor_model import TensorModel


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._arguments, self._stored = arguments, StoredVersion(arguments)
        self._is_on_demand = ON_DEMAND in json.loads(arguments["model_config"]).get("parameters", ())
        if not self._is_on_demand:
            _ = self._model.step

    @cached_property
    def _model(self) -> "TensorModel":
        from trt_attn.serving.tensor_model import TensorModel

        return TensorModel(self._arguments, self._stored, is_second_copy=self._is_on_demand)

    def execute(self, requests: list[Any]) -> list[Any]:
        return self._model.execute(requests)

    def finalize(self) -> None:
        self._stored.close()
