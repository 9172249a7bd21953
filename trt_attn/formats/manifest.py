"""A bundle's manifest.json: where its model came from, what was asked of it, and where its layers lie in the graph."""

import math
import re
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import onnx_ir as ir
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from trt_attn.families import Family, FixedInputFamily, family_for, fixed_family_for
from trt_attn.formats import migrations
from trt_attn.formats.digests import Digest
from trt_attn.formats.guards import Guard, dimensions_in
from trt_attn.formats.module_call import ModuleCall
from trt_attn.formats.nested import Value
from trt_attn.formats.routes import Route
from trt_attn.formats.schema import (
    Document,
    Schema,
    TensorSpec,
    Word,
    check_model_config,
    dynamic_dimensions,
    expect,
    require,
)
from trt_attn.formats.size_rules import SizeRules
from trt_attn.formats.tuning import Tuned
from trt_attn.ops import OPS, SparseAttention
from trt_attn.ops.contract import FLOATS, PRECISIONS, Op
from trt_attn.quantization import FORMATS

UNQUANTIZED = "none"


def _absolute_or_inside(path: str) -> str:
    if "\0" in path or (".." in Path(path).parts and not Path(path).is_absolute()):
        raise ValueError(f"is {path!r}, expected an absolute path or one inside the bundle")
    return path


SourcePath = Annotated[str, AfterValidator(_absolute_or_inside)]


class MergedLora(Schema):
    path: SourcePath
    scale: float
    left_out: list[str] = []  # tensors that the model has no place for, one for each change
    text_encoder_keys: NonNegativeInt = 0  # how many text-encoder keys the LoRA has; they are not merged
    xxh128: Digest | None = None  # of the bundle's copy. Earlier releases kept no copy, only the original's path.


class ComponentRecord(Schema):
    """The model of diffusers or transformers that `load` builds around the graphs."""

    class_name: Word
    config: dict[str, Any]
    dtype: Literal["fp32", "fp16", "bf16", "float64"]
    weights: Digest | None  # of the file with the tensors that stay in PyTorch, if there are any
    lora_layers: dict[str, tuple[PositiveInt, PositiveInt]] = {}  # each linear layer's shape, if it takes LoRAs
    processors: dict[str, str] = {}  # by layer, the class of each traced attention processor that has no settings
    call_forms: list[dict[str, str]] = []  # of the exported calls, where graphs replace runs of blocks
    # Where graphs replace a transformer's whole forward: the numbers that it never reads, as they were traced,
    unread: dict[str, int | float] = {}
    output_fields: list[Word] = []  # and the names of its results


class PipelineRecord(Schema):
    """The pipeline from which the export learned a transformer's calls."""

    class_name: Word
    makes_video: bool
    needs_image: bool
    path: SourcePath | None = None  # its folder, if --pipeline named it


class Source(Schema):
    """A checkpoint, which has a `path`, or a PyTorch module, which has a `module`.

    A transformer whose calls were learned has both, and is laid out as a module's bundle is.
    """

    path: SourcePath | None
    variant: Word | None = None
    loras: list[MergedLora] = []
    ip_adapters: list[SourcePath] = []
    given_config: dict[str, Any] = {}  # what --config said
    family: str | None  # the diffusers class, only if the graph has a family's fixed inputs
    config: dict[str, Any] = {}
    module: str = ""  # the module's class
    call: ModuleCall | None = None
    example: Digest | None = None  # of the file with the tensors of `call`
    guards: list[Guard] = []  # on a module's dynamic dimensions
    route: Route | None = None  # if the module's arguments are not simply those of `call`
    example_sizes: dict[str, tuple[int, int]] = {}  # the smallest and largest of each dimension, among the examples
    more_graphs: NonNegativeInt = 0  # only in the first graph's manifest, as is `component`
    component: ComponentRecord | None = None
    submodule: str = ""  # the part of that component which the graph replaces
    ranges: SizeRules | None = None  # of a component's dynamic dimensions
    pipeline: PipelineRecord | None = None
    calls: Digest | None = None  # of the file with calls of the whole transformer, if they were learned

    @model_validator(mode="after")
    def _complete(self) -> Self:
        require(
            ["module"] if self.path is None is self.family else ["variant", "loras", "config"], self.model_fields_set
        )
        for key in ("path", "family"):
            if getattr(self, key) is None and not self.module:
                raise ValueError(f"{key} is None, expected string")
        return self


def _controlnet_text(value: object) -> str:
    """Check the controlnet option and return it as text. Python callers may give a number."""
    if not re.fullmatch(r"\d+(,\d+)?(,repeat)?", str(value).replace(" ", "")):
        raise ValueError(f"is {value!r}, expected N,M[,repeat]")
    return str(value)


class ExportOptions(Schema):
    dtype: str
    precision: str
    deterministic: bool
    portable: bool
    block_precision: dict[str, str]  # by path, where it differs from `precision`
    controlnet: Annotated[str, BeforeValidator(_controlnet_text)] | None = None
    quantize: dict[str, str] = {}  # the format of every linear layer by its path, if any is quantised
    calibration_calls: NonNegativeInt = 0  # of the transformer, that the constant scales were measured on
    max_lora_rank: PositiveInt | None = None


class OpRecord(Schema):
    """A fused node, before any lowering. `inputs` and `outputs` map the schema's names to the graph's values."""

    path: str  # of its attention module, plus `#2` or the like if the module has an earlier op of this type
    op_type: str
    attributes: dict[str, Any]
    inputs: dict[str, str]
    outputs: dict[str, str]
    weights: dict[str, list[str]] = {}  # for an input that is a weight or a projection, its keys within the module

    @property
    def op(self) -> Op:
        known = {field.name for field in fields(OPS[self.op_type])}
        return OPS[self.op_type](**{name: value for name, value in self.attributes.items() if name in known})

    @model_validator(mode="after")
    def _valid_op(self) -> Self:
        expect("op_type", self.op_type, OPS)
        require(["precision", "deterministic"], self.attributes, "attributes.")
        try:
            names = self.op.output_names
        except (TypeError, ValueError) as error:
            raise ValueError(f"attributes do not make a valid op ({str(error).rstrip('.')})") from error
        require(names, self.outputs, "outputs.")
        return self


class LinearRecord(Schema):
    """A quantised GEMM. Its initializers are named `<path>.codes`, `<path>.scales` and so on."""

    path: str  # like `attn.to_q+to_k+to_v`, if it joins several layers
    layers: list[str] = Field(min_length=1)
    format: str
    from_checkpoint: bool  # whether its codes and scales are the checkpoint's own
    input_scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None  # None for a scale for each token
    smoothed: bool
    rotation: NonNegativeInt
    rank: NonNegativeInt  # of its 16-bit branch
    node: str  # the MatMul
    input: str
    output: str  # before any bias

    @model_validator(mode="after")
    def _known_format(self) -> Self:
        expect("format", self.format, FORMATS)
        return self


class LoraSlot(Schema):
    """The low-rank branch of one GEMM: `x @ down.T @ up + bias`.

    Layers that are one GEMM have one branch too, with `up` block-diagonal, so that it ends in one product and one sum.
    """

    layers: dict[str, PositiveInt]  # the path and the rows of each linear layer in it, in order
    columns: PositiveInt

    def shapes(self, max_rank: int) -> list[tuple[int, ...]]:
        """The shapes of `down`, `up` and `bias`, in stored order. The rank is padded for the tensor cores' loads."""
        rank = -(-len(self.layers) * max_rank // 16) * 16
        rows = sum(self.layers.values())
        return [(rank, self.columns), (rank, rows), (rows,)]

    def sizes(self, max_rank: int) -> list[int]:
        return [math.prod(shape) for shape in self.shapes(max_rank)]


class StageRecord(Schema):
    """A piece of the graph that can run alone. `inputs` and `outputs` map its own names to the graph's values."""

    path: str
    kind: Literal["embeddings", "block", "glue", "head", "module"]
    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
    # For a block: the graph's value for each tensor among its PyTorch arguments, and the layout of its result. A name
    # like `text+image`, here or in `outputs`, stands for those tensors joined along their tokens.
    arguments: dict[str, str] = {}
    returns: Value = None
    ops: list[OpRecord]
    linears: list[LinearRecord] = []
    lora: list[LoraSlot] = []  # what lies in the graph's input `lora/<path>`

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.kind != "module":
            require(["inputs", "outputs"], self.model_fields_set)
        return self


class Digests(Schema):
    graph: Digest
    weights: Digest


class Manifest(Document):
    HEADER: ClassVar = {"format": "trt-attn-bundle", "format_version": 1}

    source: Source
    options: ExportOptions
    inputs: dict[str, TensorSpec]
    patch: PositiveInt  # pixels along each side of an image token
    fusion: dict[str, int | dict[str, str]]  # how many attention modules there are, and nodes of each op
    stages: list[StageRecord]
    weights_bytes: NonNegativeInt
    shares_weights: bool = False  # whether another graph of the model has any of this one's matrices
    xxh128: Digests | None = None  # Release 0.1.0 recorded none.
    tuned: Tuned | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.has_fixed_inputs:  # A module may be in any dtype.
            require(["controlnet"], self.options.model_fields_set, "options.")
            check_model_config(self.source.config, "source.config.")
            expect("source.config._class_name", self.source.config["_class_name"], [str(self.source.family)])
            expect("options.dtype", self.options.dtype, FLOATS)
            expect("options.precision", self.options.precision, PRECISIONS)
        dynamic = dynamic_dimensions(self.inputs)
        for index, guard in enumerate(self.source.guards):
            for name in dimensions_in(guard):
                expect(f"source.guards.{index}", name, dynamic)
        recorded = {layer: linear.format for linear in self.linears() for layer in linear.layers}
        for layer in self.options.quantize | recorded:
            expect(f"options.quantize.{layer}", self.options.quantize.get(layer), [recorded.get(layer, UNQUANTIZED)])
        return self

    @property
    def takes_sparsity(self) -> bool:
        """Whether the graph has sparse attention, and so an input for its threshold."""
        return any(op.op_type == SparseAttention.__name__ for stage in self.stages for op in stage.ops)

    @property
    def left_dense(self) -> dict[str, str]:
        """Why each attention call that stayed dense under `--sparse-attention` did so."""
        reasons = self.fusion.get("left_dense")
        return reasons if isinstance(reasons, dict) else {}

    def linears(self) -> list[LinearRecord]:
        return [linear for stage in self.stages for linear in stage.linears]

    def formats(self) -> list[str]:
        """The formats that any linear layer is quantised to."""
        return [format for format in FORMATS if format in self.options.quantize.values()]

    @property
    def is_transformer(self) -> bool:
        """Whether this is the first graph of a transformer that was exported from its checkpoint, `source.path`."""
        return self.source.path is not None

    @property
    def has_fixed_inputs(self) -> bool:
        """Whether the model is one graph with its family's documented inputs. Any other graph is called by a route."""
        return self.source.family is not None

    @property
    def makes_video(self) -> bool:
        if self.source.pipeline:
            return self.source.pipeline.makes_video
        return self.is_transformer and self.family().makes_video

    def family(self) -> Family:
        """The facts about the model's class, with the pipeline that the export ran. Only if `is_transformer`."""
        if self.has_fixed_inputs:
            return self.fixed_family()
        family, pipeline = family_for(self.source.config), self.source.pipeline
        return (
            family.with_pipeline(pipeline.class_name, pipeline.makes_video, pipeline.needs_image)
            if pipeline
            else family
        )

    def fixed_family(self) -> FixedInputFamily:
        """The family, which also feeds the graph. Only if `has_fixed_inputs`."""
        return migrations.for_graph(fixed_family_for(self.source.config, self.options.controlnet), self.inputs)

    def module_call(self, graph: ir.Graph) -> ModuleCall:
        """How the module is called. Only for a bundle that was exported from a module."""
        return self.source.call or ModuleCall.flat([*self.inputs], [str(value.name) for value in graph.outputs])

    def route(self, graph: ir.Graph) -> Route:
        """How a call reaches the graph. Only for a bundle that was exported from a module."""
        return self.source.route or Route(call=self.module_call(graph))

    def expected_ops(self) -> dict[str, list[str]]:
        """The op types of each attention module."""
        expected: dict[str, list[str]] = {}
        for stage in self.stages:
            for op in stage.ops:
                expected.setdefault(op.path, []).append(op.op_type)
        return expected
