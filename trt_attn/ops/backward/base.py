"""What the ops of the backward pass have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from trt_attn.ops.contract import Op, Runtime, Spec
from trt_attn.ops.node_writer import NodeWriter


@dataclass(frozen=True, kw_only=True)
class BackwardOp(Op):
    def lower(self, g: NodeWriter, inputs: list[ir.Value], specs: Sequence[Spec], runtime: Runtime) -> list[ir.Value]:
        raise self._error("a backward pass has no ONNX form; export only the forward pass")

    def _expect(self, name: str, spec: Spec, expected: Spec) -> None:
        self._expect_dtype(name, spec, [expected.dtype])
        self._expect_shape(name, spec, expected.shape)
