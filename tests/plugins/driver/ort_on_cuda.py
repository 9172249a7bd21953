"""Sessions on ONNX Runtime's real CUDA provider, over the stand-ins of libraries.py."""

from unittest import mock

import onnxruntime

from tests.plugins.node_by_node import run_graph
from trt_attn.ops import flash_attention
from trt_attn.ops.nodes import read_node, single_node_model
from trt_attn.plugins.ort import cuda_kernels, session

STREAM = 77


def open_session(model, kernels, folder=None):
    settings = {"user_compute_stream": str(STREAM)}
    with mock.patch.object(onnxruntime, "preload_dlls"):  # It would load the real libraries, where they are installed.
        return session.create_session(model, folder, session.CUDA, kernels=kernels, settings=settings)


def store(graph, folder):
    # One block a sample keeps the self-check short in the interpreter.
    with mock.patch.object(flash_attention, "_SAMPLE_QUERIES", 20):
        cuda_kernels.store(graph, folder, "sm_90")


def stored_model(case, folder, specs=None):
    model = single_node_model(case.op, specs or case.specs)
    store(model.graph, folder)
    return model


def run(created, case):
    return list(session.run(created, dict(zip(case.op.INPUTS, case.inputs(), strict=False))).values())


def run_step(model, folder, feed, kernels):
    """The provider's own kernels do nothing here, so each fused node gets a session of its own."""
    sessions = {}

    def run_fused(node, inputs):
        op, specs = read_node(node)
        if (key := (op, *specs)) not in sessions:
            sessions[key] = open_session(single_node_model(op, specs), kernels)
        return session.run(sessions[key], dict(zip(op.INPUTS, inputs, strict=False))).values()

    return run_graph(model, folder, feed, run_fused)
