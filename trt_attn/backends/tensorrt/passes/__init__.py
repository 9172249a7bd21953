"""Passes that put any graph into the forms for which TensorRT makes its best kernels, one to a file.

They run just before a build. The bundle keeps the plain forms, which suit ONNX Runtime, and bundles from earlier
releases gain as much as new ones. benchmarks/step_traffic.py shows what they save.
"""

import logging
from collections.abc import Collection

import onnx_ir as ir

from trt_attn.backends.profile import Profile
from trt_attn.backends.shared_weights import weights_to_inputs
from trt_attn.backends.tensorrt.passes.keep_batch_axis import keep_batch_axis
from trt_attn.backends.tensorrt.passes.separate_siblings import separate_siblings
from trt_attn.backends.tensorrt.passes.split_concat_products import split_concat_products
from trt_attn.backends.tensorrt.passes.unpack_inputs_at_once import unpack_inputs_at_once
from trt_attn.families.dimensions import with_derived
from trt_attn.formats.migrations import move_scales_outside

log = logging.getLogger(__name__)


def optimized(model: ir.Model, profile: Profile, shared: Collection[str] = ()) -> ir.Model:
    """A copy of `model` after every pass, for an engine with that profile that takes the weights `shared` as inputs."""
    model = model.clone()
    graph = model.graph
    tuned = {
        str(axis): size
        for value in graph.inputs
        if value.name in profile and value.shape is not None
        for axis, size in zip(value.shape, profile[str(value.name)][1], strict=True)
        if not isinstance(axis, int) and axis.value is not None
    }
    sizes = with_derived(tuned)
    counts = {
        "move_scales_outside": move_scales_outside(graph),
        "unpack_inputs_at_once": unpack_inputs_at_once(graph),
        "split_concat_products": 0 if shared else split_concat_products(graph),  # An input's slices would be copied.
        "separate_siblings": separate_siblings(graph, sizes),
        "keep_batch_axis": keep_batch_axis(graph, sizes),
    }
    weights_to_inputs(graph, shared)
    log.debug("Rewrites for TensorRT: %s", counts)
    return model
