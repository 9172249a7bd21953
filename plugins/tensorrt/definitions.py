"""The `tensorrt.plugin` definitions: one for each op and number of tensors, all made from the contract.

A node's `aot` attribute picks the launcher. With 1, TensorRT embeds the PTX and its launch in the engine, which then
needs no Python. With 0, it calls back into Python, and CuPy launches the cubin.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any

import tensorrt as trt
import tensorrt.plugin as trtp

from trt_attn.errors import InputError
from trt_attn.ops import OPS
from trt_attn.ops.attributes import plugin_namespace
from trt_attn.ops.contract import Op, Spec, attribute_types
from trt_attn.plugins.cuda import compiler, device, launcher
from trt_attn.plugins.cuda.variant import MAX_PREPASSES
from trt_attn.plugins.tensorrt import layers

_DTYPES = {"bf16": trt.DataType.BF16, "fp16": trt.DataType.HALF, "fp32": trt.DataType.FLOAT, "bool": trt.DataType.BOOL}
_DTYPES["int32"] = trt.DataType.INT32
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def define_plugins() -> None:
    for kind in OPS.values():
        most = MAX_PREPASSES if kind.ROUNDS_OPERANDS else 0
        for inputs, outputs, temporaries in product(kind.INPUT_COUNTS, kind.OUTPUT_COUNTS, range(most + 1)):
            _define_op(kind, kind.__name__, layers.Fused, inputs, outputs, temporaries)
        for inputs, temporaries in product(kind.INPUT_COUNTS, range(most)):
            _define_op(kind, kind.__name__ + layers.PREPASS, layers.PrepassLayer, inputs, 1, temporaries)
    _define(f"{plugin_namespace(2, 1)}::QuantizeKV", ["k", "v"], {}, 1, layers.ReleasedQuantizer)


def _define_op(
    kind: type[Op], name: str, layer: Callable[..., layers.Layer], inputs: int, outputs: int, temporaries: int
) -> None:
    name = f"{layers.namespace(inputs, outputs, temporaries)}::{name}"
    tensors = [*kind.INPUTS[:inputs], *("records", "records_2", "records_3")[:temporaries]]
    _define(
        name, tensors, attribute_types(kind), outputs, lambda aot, **values: layer(kind(**values), aot, temporaries)
    )


def _define(
    name: str, tensors: Sequence[str], attributes: Mapping[str, Any], outputs: int, make: Callable[..., layers.Layer]
) -> None:
    attributes = {**attributes, "aot": int}

    def callback(work: Callable[..., Any], tensor: type, trailing: list[str], returns: Any) -> Any:
        """`work`, with the signature that `tensorrt.plugin` reads: tensors, attributes, then `trailing`."""
        annotations = {
            **dict.fromkeys(tensors, tensor),
            **attributes,
            **dict.fromkeys(trailing, inspect.Parameter.empty),
        }
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [inspect.Parameter(key, kind, annotation=annotation) for key, annotation in annotations.items()]
        signature = inspect.Signature(parameters, return_annotation=returns)

        def call(*arguments: Any, **keywords: Any) -> Any:
            bound = signature.bind_partial(*arguments, **keywords).arguments
            if missing := [key for key in annotations if key not in bound]:
                raise InputError(
                    f"A {name} node lacks {', '.join(missing)}, and TensorRT's plugins have no defaults. "
                    "Write every attribute, or use `trt-attn build`, which fills them in."
                )
            # The parser ends each string with a NUL.
            values = {
                key: bound[key].rstrip("\0") if annotation is str else bound[key]
                for key, annotation in attributes.items()
            }
            return work(make(**values), [bound[key] for key in tensors], *(bound[key] for key in trailing))

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    def describe(layer: layers.Layer, inputs: Sequence[Any]) -> tuple[Any, ...]:
        known = _specs(inputs, [[_size_if_known(size) for size in x.shape_expr] for x in inputs])
        results = layer.outputs(known, _specs(inputs, [x.shape_expr for x in inputs]))
        if len(results) != outputs:
            raise InputError(f"{name} has {outputs} outputs, but its attributes call for {len(results)}.")
        return tuple(trtp.from_shape_expr(shape, _DTYPES[dtype]) for dtype, shape in results)

    launch = tuple[str, str, trtp.KernelLaunchParams, trtp.SymExprs]
    descriptions = tuple[(trtp.TensorDesc,) * outputs]  # type: ignore[misc, valid-type]
    trtp.register(name)(callback(describe, trtp.TensorDesc, [], descriptions))
    trtp.autotune(name)(callback(_offer, trtp.TensorDesc, ["outputs"], list[trtp.AutoTuneCombination]))
    trtp.aot_impl(name)(callback(_embed, trtp.TensorDesc, ["outputs", "tactic"], launch))
    trtp.impl(name)(callback(_enqueue, trtp.Tensor, ["outputs", "stream", "tactic"], None))


def _size_if_known(size: Any) -> int | None:
    return size.constant_value() if not size.is_fake and size.is_constant else None


def _specs(tensors: Sequence[Any], shapes: Sequence[Sequence[Any]] | None = None) -> tuple[Spec, ...]:
    shapes = shapes or [[None if size < 0 else size for size in x.shape] for x in tensors]
    dtypes = [_NAMES.get(x.dtype, x.dtype.name.lower()) for x in tensors]
    return tuple(Spec(dtype, tuple(shape)) for dtype, shape in zip(dtypes, shapes, strict=True))


def _offer(layer: layers.Layer, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    """Only the graph's own dtypes are offered, so TensorRT cannot pick narrower ones."""
    dtypes = ", ".join(tensor.dtype.name for tensor in (*inputs, *outputs))
    return [trtp.AutoTuneCombination(dtypes, "LINEAR", layer.tactics(_specs(inputs), device.current_gpu()))]


def _embed(layer: layers.Layer, inputs: Sequence[Any], outputs: Sequence[Any], tactic: int) -> tuple[Any, ...]:
    gpu = device.current_gpu()
    layers.check_driver_loads_ptx(gpu)
    variant = layer.variant(_specs(inputs), gpu, tactic)
    blocks, scalars, _ = variant.launch(layer.shapes([list(tensor.shape_expr) for tensor in inputs]))
    launch = trtp.KernelLaunchParams(grid_x=blocks, block_x=variant.threads, shared_mem=variant.shared_bytes)
    arguments = trtp.SymExprs.from_tuple(tuple(map(trtp.SymInt32, scalars)))
    return variant.name, compiler.compile_variant(variant).ptx, launch, arguments


def _enqueue(layer: layers.Layer, inputs: Sequence[Any], outputs: Sequence[Any], stream: int, tactic: int) -> None:
    gpu = device.current_gpu()
    variant = layer.variant(_specs(inputs), gpu, tactic)
    size = variant.launch(layer.shapes([tuple(tensor.shape) for tensor in inputs]))
    # By address: the tensors' __cuda_array_interface__ raises for bf16.
    addresses = [x.data_ptr for x in inputs]
    if isinstance(layer, layers.ReleasedQuantizer):
        addresses.insert(0, addresses[0])  # The kernel takes Q, and does not read it.
    launcher.launch(variant, size, addresses, [x.data_ptr for x in outputs], gpu.index, stream)
