"""A graph's inputs and outputs, and the checks of a call against them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from torch import Tensor

from trt_attn.errors import InputError
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.guards import Guard, dimensions_in
from trt_attn.formats.manifest import Manifest
from trt_attn.formats.module_call import EXPORT_THAT_CALL
from trt_attn.formats.schema import TensorSpec, dimension_sizes, dynamic_dimensions
from trt_attn.ops import dtypes
from trt_attn.ops.nodes import spec_of

OUTPUT = "sample"
Dimensions = dict[str, int]  # the value of each dynamic dimension in one call
_MOST_COMBINATIONS = 1 << 24  # of sizes, for which a guard is evaluated


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, TensorSpec]
    output: TensorSpec
    guards: Sequence[Guard] = ()

    @classmethod
    def of(cls, bundle: Bundle, graph: ir.Graph) -> "Signature":
        if bundle.manifest.source.family is None:
            raise InputError(
                f"{bundle.path} holds a {bundle.manifest.source.module}, expected a diffusion transformer. "
                "Run it with trt_attn.load."
            )
        return cls(bundle.manifest.inputs, TensorSpec.of(spec_of(graph.outputs[0])), bundle.manifest.source.guards)

    @property
    def dynamic(self) -> set[str]:
        return set(dynamic_dimensions(self.inputs))

    @property
    def batches(self) -> bool:
        """Whether calls can be joined along the first axis. Ids and rotary tables have no batch axis."""
        return all(spec.shape[0] == "batch" for spec in (*self.inputs.values(), self.output))

    def fitted(self, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Cast times and positions, which pipelines pass in any dtype, and broadcast a single time over the batch."""
        result = dict(feed)
        for name, spec in self.inputs.items():
            if name in feed and (spec.shape[0] != "batch" or len(spec.shape) == 1):
                result[name] = feed[name].to(dtypes.TORCH[spec.dtype])
                if spec.shape == ["batch"] and feed[name].numel() == 1:
                    result[name] = result[name].reshape(1).expand(len(feed["hidden_states"]))
        return result

    def measure(self, feed: Mapping[str, Tensor]) -> Dimensions:
        """Check that `feed` has exactly the graph's inputs and that they agree, and return the dynamic dimensions."""
        if extra := [name for name in feed if name not in self.inputs]:
            raise InputError(f"The graph cannot honour {extra[0]}: it takes {', '.join(self.inputs)}. Leave it out.")
        if missing := [name for name in self.inputs if name not in feed]:
            raise InputError(f"{missing[0]} is missing. The graph needs all of: {', '.join(self.inputs)}.")
        dimensions: Dimensions = {}
        shown_by: dict[str, str] = {}
        for name, spec in self.inputs.items():
            shape, wanted = list(feed[name].shape), spec.shape
            if (dtype := dtypes.name_of(feed[name].dtype)) != spec.dtype:
                raise InputError(
                    f"{name} is {dtype}, expected {spec.dtype}. "
                    f"Give the pipeline dtype={dtypes.TORCH[spec.dtype]}, or export with another --dtype."
                )
            if len(shape) != len(wanted) or any(
                not size or (isinstance(axis, int) and size != axis) for size, axis in zip(shape, wanted, strict=True)
            ):
                raise InputError(f"{name} has the shape {shape}, expected [{', '.join(map(str, wanted))}], not empty.")
            for size, axis in zip(shape, wanted, strict=True):
                if axis == "tokens":  # Both streams come before any input that spans them.
                    dimensions[axis] = dimensions["text_tokens"] + dimensions["image_tokens"]
                    shown_by[axis] = "the text with the image"
                if isinstance(axis, str) and dimensions.setdefault(axis, size) != size:
                    raise InputError(
                        f"{name} has {axis} = {size}, but {shown_by[axis]} has {dimensions[axis]}. Make them agree."
                    )
                shown_by.setdefault(str(axis), name)
        for side in ("latent_height", "latent_width"):
            if dimensions.get(side, 0) % 2:
                raise InputError(f"{shown_by[side]} has {side} = {dimensions[side]}, expected an even number.")
        _check_guards(self.guards, dimensions, "The inputs have", "Pass such sizes")
        return dimensions


def measure_module(
    inputs: Mapping[str, TensorSpec], feed: Mapping[str, Tensor], guards: Sequence[Guard] = ()
) -> Dimensions:
    """Return the dynamic dimensions of a call to a module. Unlike a transformer's, their names carry no meaning.

    Raises InputError unless the tensors fit the module's inputs, each other and the guards.
    """
    first_seen: dict[str, tuple[int, str]] = {}
    for name, spec in inputs.items():
        x = feed[name]
        if (
            dtypes.name_of(x.dtype) != spec.dtype
            or x.ndim != len(spec.shape)
            or any(map(_misfits, x.shape, spec.shape))
        ):
            found = TensorSpec.of(dtypes.spec_of(x))
            raise InputError(f"{name} is {found}, expected {spec}. Pass that, or {EXPORT_THAT_CALL}.")
        for size, axis in zip(x.shape, spec.shape, strict=True):
            if isinstance(axis, str) and (first := first_seen.setdefault(axis, (size, name)))[0] != size:
                raise InputError(f"{name} has {axis} = {size}, but {first[1]} has {first[0]}. Make them agree.")
    sizes = {dimension: size for dimension, (size, _) in first_seen.items()}
    _check_guards(guards, sizes, "The inputs have", "Pass such sizes")
    return sizes


def check_module_profile(manifest: Manifest, profile: Mapping[str, Sequence[Sequence[int]]]) -> None:
    """Raises InputError unless an engine's smallest, tuned and largest shapes each satisfy the module's guards."""
    for index, point in enumerate(("smallest", "tuned", "largest")):
        sizes = dimension_sizes(manifest.inputs, {name: shapes[index] for name, shapes in profile.items()})
        _check_guards(manifest.source.guards, sizes, f"The {point} shape has", "Give --range such sizes")


def unenforced_guard(manifest: Manifest, ranges: Mapping[str, Sequence[int]]) -> Guard | None:
    """Find a guard that some size within `ranges` may break. Only a caller that checks this guard may run the graph.

    Each range runs from its first value to its last. A dimension without a range takes any size.
    """
    for guard in manifest.source.guards:
        names = dimensions_in(guard)
        if not ranges.keys() >= set(names):
            return guard
        spans = [range(ranges[name][0], ranges[name][-1] + 1) for name in names]
        if math.prod(map(len, spans)) > _MOST_COMBINATIONS:
            return guard
        if not guard.holds(dict(zip(names, np.ix_(*spans), strict=True))).all():
            return guard
    return None


def _check_guards(guards: Sequence[Guard], sizes: Mapping[str, int], subject: str, remedy: str) -> None:
    if broken := next((guard for guard in guards if not guard.holds(sizes)), None):
        actual = " and ".join(f"{name} = {sizes[name]}" for name in dimensions_in(broken))
        raise InputError(
            f"{subject} {actual}, but the graph computes what the module does only where {broken}. "
            f"{remedy}, or export another bundle with an example of this size."
        )


def _misfits(size: int, wanted: int | str) -> bool:
    return size != wanted if isinstance(wanted, int) else not size
