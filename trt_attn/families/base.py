"""The facts that a family of models declares."""

import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Self

import torch

from trt_attn.errors import InputError
from trt_attn.families import ip_adapter, pipelines
from trt_attn.families.attention import FusedProcessor
from trt_attn.families.editing import Editing
from trt_attn.families.layout import IMAGE as IMAGE
from trt_attn.families.layout import TEXT as TEXT
from trt_attn.families.layout import Layout
from trt_attn.families.naming import Names
from trt_attn.families.weightless import meta_parameters, weightless_model
from trt_attn.sizes import Size

HEAD_DIM = 128  # of every published model
TEXT_TOKENS = 512  # as the pipelines pad a prompt by default
_DISTILLED_STEPS = 4  # on the model cards of FLUX.1-schnell and FLUX.2-klein
MAX_DEPTH = 256  # of each list of layers

Bounds = tuple[int, int, int]  # of a dynamic dimension: smallest, the one to tune for, largest
Shapes = Mapping[str, Sequence[int]]  # of a checkpoint's tensors


class ControlNet(NamedTuple):
    """How many residuals a ControlNet gives for each list of blocks, and whether the first list's go round in turn."""

    double: int
    single: int
    repeat: bool

    @classmethod
    def parse(cls, text: str) -> "ControlNet":
        match = re.fullmatch(r"(\d{1,3})(?:,(\d{1,3}))?(,repeat)?", str(text).replace(" ", ""))
        if not match or not int(match[1]) + int(match[2] or 0):
            raise InputError(
                f"Cannot read --controlnet {text!r}; give the ControlNet's num_layers and num_single_layers, like 5,10."
            )
        return cls(int(match[1]), int(match[2] or 0), bool(match[3]))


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


class Ranges(NamedTuple):
    """The calls that an engine or a deployment covers, each as `LOW..HIGH` or one value."""

    size: str | int = "512x512..2048x2048"
    batch: str | int = "1..4"
    text_tokens: str | int = "1..512"
    frames: str | int = "1..81"  # Only a video model reads it.


class Pictures(NamedTuple):
    """Stands for that many images among a pipeline's arguments. The export makes them, at the size of the result."""

    number: int


@dataclass(frozen=True)
class Pipeline:
    """How to call a diffusers pipeline."""

    count_tokens: Callable[[Any, str], int]  # of a prompt, before the pipeline truncates it
    guided: Callable[[Any], bool] = lambda pipe: True  # whether guidance has any effect
    guidance: str = "guidance_scale"  # the keyword for it
    negative_prompt: str | None = None  # if guidance needs one
    editing: Editing | None = None  # if it takes images
    needs_image: bool = False
    max_sequence_length: int = TEXT_TOKENS  # the pipeline's default for that keyword
    pad_multiple: int | None = None  # of an encoded prompt's length; None if it is always `max_sequence_length`
    # From the pipeline and its transformer's config: whether the pipeline's defaults are for a slower sibling model.
    step_distilled: Callable[[Any, Mapping[str, Any]], bool] = lambda pipe, config: False
    distilled_steps: Callable[[Any], int] = lambda pipe: _DISTILLED_STEPS
    no_guidance: float = 1.0  # the guidance at which the negative prompt has no effect
    guides_by_default: bool = True
    step_arguments: Callable[[Any, int], dict[str, Any]] = lambda pipe, steps: {}  # more that so many steps need
    # The keywords of each further call that the export learns. With None, it adds an `image` if that is optional.
    variations: Sequence[Mapping[str, Any]] | None = None

    @classmethod
    def of_signature(cls, class_name: str) -> Self:
        """What the keywords of a pipeline that no family declares show. Raises InputError if diffusers lacks it."""
        defaults = pipelines.defaults(pipelines.pipeline_class(class_name))
        return cls(
            lambda pipe, prompt: len((getattr(pipe, "tokenizer", None) or pipe.processor.tokenizer)(prompt).input_ids),
            guidance="guidance_scale" if "true_cfg_scale" not in defaults else "true_cfg_scale",
            negative_prompt=" " if "true_cfg_scale" in defaults else None,
            max_sequence_length=defaults.get("max_sequence_length") or TEXT_TOKENS,
            pad_multiple=1,  # It may not pad at all.
        )

    def default_steps(self, pipe: Any, config: Mapping[str, Any]) -> int:
        """The model's own step count. `config` is the transformer's."""
        return self.distilled_steps(pipe) if self.step_distilled(pipe, config) else pipelines.default_steps(pipe)

    def default_guidance(self, pipe: Any, config: Mapping[str, Any]) -> float | None:
        """The model's own guidance, or None if that is the pipeline's default."""
        return self.no_guidance if self.step_distilled(pipe, config) or not self.guides_by_default else None

    def padded_lengths(self, longest_prompt: int, max_sequence_length: int | None = None) -> tuple[int, int]:
        """The shortest and the longest text that the transformer gets for prompts of up to that many tokens."""
        most = max_sequence_length or self.max_sequence_length
        if self.pad_multiple is None:
            return most, most
        return min(self.pad_multiple, most), min(
            math.ceil(longest_prompt / self.pad_multiple) * self.pad_multiple, most
        )

    def arguments(
        self, pipe: Any, prompt: str, size: Size, steps: int, text_tokens: int, guidance: float | None = None
    ) -> dict[str, Any]:
        """Those of a call of `pipe`. Raises InputError for what it would cut off or ignore."""
        if (tokens := self.count_tokens(pipe, prompt)) > text_tokens:
            raise InputError(f"The prompt has {tokens} tokens; shorten it to at most {text_tokens}.")
        arguments: dict[str, Any] = {"prompt": prompt, "num_inference_steps": steps, "max_sequence_length": text_tokens}
        if not pipelines.takes(type(pipe), "max_sequence_length"):
            del arguments["max_sequence_length"]
        if guidance is not None:
            if guidance > 1 and not self.guided(pipe):
                raise InputError(f"guidance is {guidance}, but this model is distilled to take none. Leave it out.")
            arguments[self.guidance] = guidance
        if self.negative_prompt and (guidance is None or guidance > 1):
            arguments["negative_prompt"] = self.negative_prompt
        if pipelines.takes(type(pipe), "max_area"):  # Kontext scales every result to this.
            arguments["max_area"] = size.width * size.height
        return arguments | self.step_arguments(pipe, steps) | size._asdict()


@cache
def default_config(class_name: str) -> dict[str, Any]:
    """Every setting of that diffusers class, with its default."""
    import diffusers

    return {key: each.default for key, each in inspect.signature(getattr(diffusers, class_name)).parameters.items()}


def in_any_block(path: str) -> str:
    """The pattern for a layer and its like in the other blocks of its list."""
    return re.sub(r"((?:blocks?|layers)\.(?:[a-z_]+\.)?)\d+", r"\1*", path, count=1)


class Family:
    """One diffusers transformer class, with one configuration. Every fact but `class_name` is optional."""

    class_name: ClassVar[str]  # in diffusers
    only_for_pipeline: ClassVar[str] = ""  # set if, in that class of pipeline, this replaces the usual family
    signatures: ClassVar[tuple[str, ...]] = ()  # A single file that has one of these keys is of this family.
    resembles: ClassVar[tuple[str, ...]] = ()  # the classes whose signatures its files have too
    original_names: ClassVar[Names] = {}  # of its layers, where they differ from diffusers'
    flat_tables: ClassVar[Mapping[str, int]] = {}  # patterns for original vectors that diffusers has as so many rows
    stacked_qkv: ClassVar[str] = ""  # a pattern for packed weights of Q, K and V that some files order head by head
    model_variants: ClassVar[tuple[ModelVariant, ...]] = ()
    unused_tensors: ClassVar[tuple[str, ...]] = ()  # how those in a single file start that are no part of the model
    # By default `--quantize` leaves alone every layer outside the blocks, and this many at each end of each list.
    sensitive_blocks: ClassVar[int] = 0
    sensitive_layers: ClassVar[tuple[str, ...]] = ()  # patterns for further ones
    modulation_layers: ClassVar[tuple[str, ...]] = ()  # patterns for those inside the blocks
    # Patterns for the layers that a sibling model has, and this one may lack or have in another shape. A LoRA's changes
    # to those are left out. A pattern is searched for in a layer's name, in either naming, with underscores for dots.
    sibling_layers: ClassVar[tuple[str, ...]] = ()
    layout: ClassVar[Layout | None] = None  # for `fuse` across ranks
    pipelines: ClassVar[Mapping[str, Pipeline]] = {}  # those that run from a prompt alone, by class name
    edit_pipelines: ClassVar[Mapping[str, Pipeline]] = {}  # those that need an image too
    # What `fuse` puts in place of each of diffusers' default attention processors, to fuse norm and RoPE too.
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {}
    resizable_input: ClassVar[str] = ""  # the weight for which diffusers takes a LoRA of any number of channels
    takes_controlnet: ClassVar[bool] = False
    takes_ip_adapter: ClassVar[bool] = False
    makes_video: ClassVar[bool] = False
    checkpointing_drops_mask: ClassVar[bool] = False  # in diffusers, for the single blocks; `fuse` repairs that

    def __init__(self, config: Mapping[str, Any], controlnet: str | None = None) -> None:
        self.config, self.controlnet = dict(config), ControlNet.parse(controlnet) if controlnet else None
        if controlnet and not self.takes_controlnet:
            raise InputError(f"--controlnet is for FLUX.1, but this is a {self.class_name}. Leave it out.")
        for key, value in self.config.items():
            if key in ("num_layers", "num_single_layers", "approximator_layers") and not (
                isinstance(value, int) and 0 <= value <= MAX_DEPTH
            ):
                raise InputError(
                    f"{key} is {value!r}, expected a whole number up to {MAX_DEPTH}. Check the model's config.json."
                )

    @property
    def ip_adapters(self) -> list[dict[str, Any]]:
        return self.config.get(ip_adapter.CONFIG_KEY, [])

    @property
    def default_ranges(self) -> Ranges | None:
        """What `build` covers by default. With None, that follows from the pipeline's own defaults."""
        return None

    @property
    def settings(self) -> SimpleNamespace:
        """The configuration, with diffusers' defaults for what it leaves out."""
        return SimpleNamespace(**default_config(self.class_name) | self.config)

    def model(self, dtype: torch.dtype = torch.float32) -> Any:
        """The unmodified diffusers model, in the dtypes that `from_pretrained` gives it, with meta parameters."""
        model = weightless_model(self.class_name, self.config, dtype)
        if self.ip_adapters:
            with meta_parameters():
                ip_adapter.attach(model, self.ip_adapters, dtype)
        return model.eval()

    @classmethod
    def infer_config(cls, shapes: Shapes) -> dict[str, Any]:
        """The configuration of a checkpoint that has none, from its tensors in diffusers' naming."""
        raise InputError(f"A single file does not show a {cls.class_name}'s configuration. Pass a diffusers folder.")

    @classmethod
    def usual_config(cls, shapes: Shapes) -> dict[str, Any]:
        """Settings that no shape shows, where the published models' are not diffusers' defaults. None, if they vary."""
        return {}

    @classmethod
    def header_config(cls, stated: Mapping[str, Any]) -> dict[str, Any]:
        """diffusers' settings for those that a single file's header states in the original code's terms."""
        return {}

    @classmethod
    def names_for(cls, shapes: Shapes, lora_keys: Collection[str] = ()) -> Names:
        """The original names in a checkpoint of those shapes, which are in either naming, or in a LoRA for it."""
        return cls.original_names

    def block_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A block's arguments as its graph takes them, where the code around the blocks stays in PyTorch."""
        return arguments

    def check_exportable(self) -> None:
        """Raises InputError for a configuration that diffusers builds, but that no graph can serve."""

    def make_traceable(self, component: Any) -> None:
        """Before the export traces a pipeline's other model, replace any of its code that would fix the sizes."""

    def with_pipeline(self, name: str, makes_video: bool, needs_image: bool) -> Self:
        """The family with a pipeline that an export has run, and that the family need not declare."""
        if name in {**self.pipelines, **self.edit_pipelines}:
            return self
        table = "edit_pipelines" if needs_image else "pipelines"
        facts = {table: {**getattr(self, table), name: Pipeline.of_signature(name)}, "makes_video": makes_video}
        family = object.__new__(type(self))
        vars(family).update(vars(self) | facts)
        return family
