"""What every step needs to know about a family of models."""

import copy
import inspect
import math
import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from trt_attn.errors import InputError
from trt_attn.families import ip_adapter, pipelines
from trt_attn.families.attention import FusedProcessor
from trt_attn.families.editing import Editing
from trt_attn.ops.contract import MODULE_OPS
from trt_attn.sizes import Size

HEAD_DIM = 128  # of every published model
TEXT_TOKENS = 512  # as the pipelines pad a prompt by default
_DISTILLED_STEPS = 4  # on the model cards of FLUX.1-schnell and FLUX.2-klein
MAX_DEPTH = 256  # of each list of layers
TEXT, IMAGE = "encoder_hidden_states", "hidden_states"  # diffusers' names for the two token streams

Bounds = tuple[int, int, int]  # of a dynamic dimension: smallest, the one to tune for, largest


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


class Ranges(NamedTuple):
    """The calls that an engine or a deployment covers, each as `LOW..HIGH` or one value."""

    size: str | int = "512x512..2048x2048"
    batch: str | int = "1..4"
    text_tokens: str | int = "1..512"
    frames: str | int = "1..81"  # Only a video model reads it.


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

    def default_steps(self, pipe: Any, config: Mapping[str, Any]) -> int:
        """The model's own step count. `config` is the transformer's."""
        return _DISTILLED_STEPS if self.step_distilled(pipe, config) else pipelines.default_steps(pipe)

    def default_guidance(self, pipe: Any, config: Mapping[str, Any]) -> float | None:
        """The model's own guidance, or None if that is the pipeline's default."""
        return 1.0 if self.step_distilled(pipe, config) else None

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
        if guidance is not None:
            if guidance > 1 and not self.guided(pipe):
                raise InputError(f"guidance is {guidance}, but this model is distilled to take none. Leave it out.")
            arguments[self.guidance] = guidance
        if self.negative_prompt and (guidance is None or guidance > 1):
            arguments["negative_prompt"] = self.negative_prompt
        if "max_area" in _parameter_names(type(pipe).__call__):  # Kontext scales every result to this.
            arguments["max_area"] = size.width * size.height
        return arguments | size._asdict()


@cache
def _parameter_names(function: Callable[..., Any]) -> frozenset[str]:
    """Cached, since the server checks each request's arguments before it may answer 429."""
    return frozenset(inspect.signature(function).parameters)


@cache
def default_config(class_name: str) -> dict[str, Any]:
    """Every setting of that diffusers class, with its default."""
    import diffusers

    return {key: each.default for key, each in inspect.signature(getattr(diffusers, class_name)).parameters.items()}


def in_any_block(path: str) -> str:
    """The pattern for a layer and its like in the other blocks of its list."""
    return re.sub(r"(blocks\.(?:[a-z_]+\.)?)\d+", r"\1*", path)


class Family(ABC):
    """One diffusers transformer class, with one configuration."""

    class_name: ClassVar[str]  # in diffusers
    block_lists: ClassVar[tuple[str, ...]]  # the model's lists of blocks, in running order
    pipelines: ClassVar[Mapping[str, Pipeline]] = {}  # those that run from a prompt alone, by class name
    edit_pipelines: ClassVar[Mapping[str, Pipeline]] = {}  # those that need an image too
    # What `fuse` puts in place of each of diffusers' default attention processors. Any other does more than ours.
    processors: ClassVar[Mapping[str, type[FusedProcessor]]] = {}
    resizable_input: ClassVar[str] = ""  # the weight for which diffusers takes a LoRA of any number of channels
    takes_controlnet: ClassVar[bool] = False
    takes_ip_adapter: ClassVar[bool] = False
    makes_video: ClassVar[bool] = False
    checkpointing_drops_mask: ClassVar[bool] = False  # in diffusers, for the single blocks; `fuse` repairs that
    example_lengths: Mapping[str, int] = {}  # what `example_inputs` gives each dimension of `other_bounds`
    exported_inputs: Mapping[str, Any] = {}  # the specs of a graph that exists already, maybe from an earlier release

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

    def for_graph(self, inputs: Mapping[str, Any]) -> Self:
        """The family as it feeds a graph with those inputs."""
        (family := copy.copy(self)).exported_inputs = inputs
        return family

    def within(self, bounds: Mapping[str, Sequence[int]]) -> Self:
        """The family with example inputs that fit those bounds."""
        ends = {name: bounds.get(name, [length]) for name, length in self.example_lengths.items()}
        lengths = {name: min(max(each[0], self.example_lengths[name]), each[-1]) for name, each in ends.items()}
        (family := copy.copy(self)).example_lengths = lengths
        return family

    @property
    def ip_adapters(self) -> list[dict[str, Any]]:
        return self.config.get(ip_adapter.CONFIG_KEY, [])

    @property
    def patch(self) -> int:
        """Pixels along each side of an image token: the VAE shrinks by 8, and a token is 2 x 2 latents."""
        return 16

    @property
    def default_ranges(self) -> Ranges:
        """An engine reserves memory for its largest call, which must fit beside the weights on an 80 GB GPU."""
        return Ranges()

    @property
    def other_bounds(self) -> dict[str, Bounds]:
        """The default for each dynamic dimension that `Ranges` does not give."""
        return {}

    def setting(self, key: str) -> Any:
        """The configuration's value, or diffusers' default."""
        return self.config[key] if key in self.config else default_config(self.class_name)[key]

    def model(self, dtype: torch.dtype = torch.float32) -> Any:
        """The unmodified diffusers model, in the dtypes that `from_pretrained` gives it, with meta parameters."""
        import diffusers

        def to_meta(_: nn.Module, __: str, parameter: nn.Parameter) -> Any:
            return nn.Parameter(parameter.to("meta"), requires_grad=False)

        kind = getattr(diffusers, self.class_name)
        known = {key: self.config[key] for key in default_config(self.class_name) if key in self.config}
        # Unlike a meta device context, this leaves the tables that a model computes for itself real.
        with (
            torch.random.fork_rng(devices=[]),
            register_module_parameter_registration_hook(to_meta),
            warnings.catch_warnings(action="ignore", category=FutureWarning),  # diffusers warns of its own imports.
        ):
            model = kind(**known)
            if self.ip_adapters:
                ip_adapter.attach(model, self.ip_adapters)
        for name, parameter in model.named_parameters():
            kept = set(name.split(".")) & set(kind._keep_in_fp32_modules or ())
            parameter.data = parameter.data.to(torch.promote_types(dtype, torch.float32) if kept else dtype)
        return model.eval()

    @classmethod
    def blocks(cls, model: nn.Module) -> dict[str, nn.Module]:
        """Each block by its path, in running order."""
        lists = {name: model.get_submodule(name).children() for name in cls.block_lists}
        return {f"{name}.{index}": block for name, blocks in lists.items() for index, block in enumerate(blocks)}

    @classmethod
    def is_in_block(cls, path: str) -> bool:
        return path.startswith(tuple(f"{name}." for name in cls.block_lists))

    def fused_ops(self, attention: nn.Module) -> list[str]:
        """The op types that an attention module must become. One that attends more than once repeats a type."""
        return list(MODULE_OPS)

    @abstractmethod
    def example_inputs(
        self, size: Size, batch: int, text_tokens: int, generator: torch.Generator, frames: int = 1
    ) -> dict[str, Any]:
        """Plausible fp32 arguments for the model's `forward`. `frames` counts a video model's latent frames."""

    def normalize_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Fill in the optional arguments that the graph always takes."""
        return dict(arguments)

    def graph_inputs(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        """The graph's inputs, in any dtype, from the arguments of the model's `forward`.

        Any other argument that would change the result is refused. A subclass first takes out those that it handles.
        """
        for name, value in arguments.items():
            if name.endswith("attention_kwargs") and isinstance(value, Mapping):
                for key, each in value.items():
                    if key == "scale" and each != 1:
                        raise InputError(
                            f"{name} sets the LoRA scale {each}, but a bundle's LoRAs are merged. "
                            f"Leave it out, and export with --lora FILE:{each}; or export with --max-lora-rank."
                        )
                    if key != "scale" and each is not None:
                        raise InputError(f"The graph cannot honour {name}[{key!r}]. Leave it out.")
            elif name in ("timestep", "target_timestep", "guidance") and not isinstance(value, Tensor | None):
                raise InputError(f"{name} is {type(value).__name__}, expected a tensor with a value for each sample.")
            elif name != "return_dict" and not isinstance(value, Tensor) and value:
                raise InputError(f"The graph cannot honour {name}: it has no input for it. Leave it out.")
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        # Some pipelines repeat the ids for each sample, and diffusers reads the first.
        return {name: x[0] if name.endswith("_ids") and x.ndim == 3 else x for name, x in tensors.items()}
