"""How a family's checkpoints are read, and how its model is cut into stages for the exporter and `compare`."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from trt_attn.families.base import Family
from trt_attn.families.naming import Names
from trt_attn.formats.manifest import ExportOptions
from trt_attn.ops.contract import Spec

Shapes = Mapping[str, Sequence[int]]
Sdpa = dict[str, Any]  # the arguments of scaled_dot_product_attention
Calls = Mapping[str, tuple[Any, Any]]  # the arguments and the result of each module outside the blocks


class StageModule(nn.Module):
    """A function of some modules and parameters, which keep their names. It gets this module, and then the inputs."""

    def __init__(self, function: Callable[..., Any], **parts: Any) -> None:
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    @classmethod
    def of(cls, model: nn.Module, names: Sequence[str], function: Callable[..., Any]) -> "StageModule":
        return cls(function, **{name: getattr(model, name) for name in names})

    def forward(self, inputs: list[Tensor]) -> Any:
        return self.function(self, *inputs)


@dataclass(frozen=True)
class Stage:
    """A subgraph. Stages run in order, and each reads the latest value of each name in `inputs`.

    A name that no earlier stage wrote is an input of the graph. Stages that share a `module` are traced once. Its
    parameter names, after `prefix`, are the checkpoint's keys.
    """

    path: str  # of the PyTorch module
    kind: str  # "embeddings", "block", "glue" (no weights, between two others) or "head"
    module: StageModule
    inputs: dict[str, Spec]  # A dimension given by name is dynamic.
    outputs: dict[str, Spec]
    producers: dict[str, str] = field(default_factory=dict)  # The module behind each output, if there are several.

    @property
    def prefix(self) -> str:
        return f"{self.path}." if self.kind == "block" else ""


class ModelVariant(NamedTuple):
    """A published model that has the shapes of a more usual one, and differs in one switch of its configuration."""

    name: str
    usual: str
    key: str  # true for this model
    file_names: str  # a pattern that its files' names have
    marker: str = ""  # a tensor by which ComfyUI's files show it
    needs: str = ""  # a switch that its shapes do show

    def fits(self, config: Mapping[str, Any]) -> bool:
        return not self.needs or bool(config.get(self.needs))

    def is_named_in(self, name: str) -> bool:
        return bool(re.search(self.file_names, name, re.IGNORECASE))


class FamilyExporter(Family):
    signatures: ClassVar[tuple[str, ...]]  # A single file that has one of these keys is of this family.
    original_names: ClassVar[Names] = {}  # of its layers, where they differ from diffusers'
    model_variants: ClassVar[tuple[ModelVariant, ...]] = ()
    unused_tensors: ClassVar[tuple[str, ...]] = ()  # how those in a single file start that are no part of the model
    # By default `--quantize` leaves alone every layer outside the blocks, and this many blocks at each end.
    sensitive_blocks: ClassVar[int] = 0
    modulation_layers: ClassVar[tuple[str, ...]] = ()  # patterns for those inside the blocks

    @classmethod
    @abstractmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        """The configuration of a checkpoint that has none, from its tensors in diffusers' naming."""

    @abstractmethod
    def stages(self, options: ExportOptions) -> list[Stage]: ...

    @abstractmethod
    def block_inputs(self, path: str, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """The tensors among the arguments with which diffusers calls that block, by the stages' names."""

    def idle_layers(self, arguments: Mapping[str, Any]) -> list[str]:
        """Patterns for the layers that diffusers does not run when its model is called with `arguments`."""
        return []

    def embedded(self, calls: Calls) -> dict[str, Tensor]:
        """The first stage's outputs that are neither a block's inputs nor the whole result of their module."""
        return {}

    def attention_calls(self, calls: Sequence[Sdpa], inputs: Mapping[str, Tensor]) -> Sequence[Sdpa]:
        """What each FlashAttention of a module computes, from the module's calls of SDPA and its stage's inputs."""
        return calls

    # These three matter only where diffusers' blocks keep the streams apart and the stages keep them joined.

    def block_outputs(self, names: Sequence[str]) -> Sequence[str]:
        """The names of what diffusers' block returns, if its stage's outputs are `names`."""
        return names

    def to_stage(self, values: Mapping[str, Tensor], names: Iterable[str]) -> dict[str, Tensor]:
        """A stage's values of those names, from those that diffusers' blocks take and return."""
        return {name: values[name] for name in names}

    def to_block(self, streams: Mapping[str, Tensor], arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """A stage's streams, as diffusers' block returns them when it is called with `arguments`."""
        return dict(streams)

    def head(self, model: Any) -> StageModule:
        """The last stage, on the weights of `model`."""
        return StageModule.of(
            model, ("norm_out", "proj_out"), lambda m, image, temb: m.proj_out(m.norm_out(image, temb))
        )

    def head_inputs(self, calls: Calls) -> dict[str, Tensor]:
        """What a run of the diffusers model shows of the last stage's inputs."""
        return dict(zip(("hidden_states", "temb"), calls["norm_out"][0], strict=True))
