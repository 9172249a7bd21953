"""A stock diffusers pipeline that makes the same images with one transformer after another."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

import trt_attn
from trt_attn import progress
from trt_attn.comparison.report_data import ImageSettings
from trt_attn.errors import InputError, first_line
from trt_attn.exporter.checkpoint.pipeline_files import PipelineFiles
from trt_attn.families import Family, pipelines
from trt_attn.families.base import TEXT
from trt_attn.families.pipelines import run_seeded
from trt_attn.families.video import Sound, seeded_clip
from trt_attn.formats.components import FP32_FOR_VIDEO, TRANSFORMERS
from trt_attn.formats.schema import TensorSpec
from trt_attn.sizes import parse_size
from trt_attn.skipping.model import follow_scheduler

_EMBEDDINGS = (TEXT, "pooled_projections")
_USE_ITS_OWN = "Give --pipeline the model's own diffusers folder."


class Job(NamedTuple):
    prompt: int  # its index
    seed: int
    steps: int


@dataclass(frozen=True)
class Generation:
    pixels: Tensor  # uint8 [frames, height, width, channels]; an image is one frame
    latents: list[Tensor]  # after each step
    finite: bool
    skipped: int | None  # of the transformer's calls, where steps are skipped
    calls: int | None
    sound: Sound | None = None


class _Encoded(BaseException):
    """Stops a pipeline once it reaches its transformer. A modular pipeline would log a traceback for an Exception."""


def load_pipeline(
    files: PipelineFiles,
    empty_transformer: nn.Module,
    dtype: torch.dtype,
    backend: str,
    makes_video: bool = False,
    left_out: Sequence[str] = (),
) -> Any:
    """Load the pipeline without a transformer or those `left_out`: its exported parts on `backend`, others on the CPU.

    Some pipelines read their transformer's config as they are built, so `empty_transformer` is there until then.
    Raises InputError if diffusers cannot.
    """
    kind = pipelines.pipeline_class(files.class_name)
    exported = {name: trt_attn.load(part.path, backend=backend) for name, part in files.exported.items()}
    parts = dict.fromkeys(left_out) | exported
    dtypes = dict.fromkeys(FP32_FOR_VIDEO, torch.float32) | {"default": dtype} if makes_video else dtype
    try:
        with pipelines.no_progress_bars(), files.readable() as folder:
            pipe = pipelines.load_pipeline(kind, folder, empty_transformer, dtypes, files.variant, **parts)
    except Exception as error:  # The errors of diffusers, transformers and safetensors share no base class.
        raise InputError(f"diffusers cannot load {files.folder} ({first_line(error)}). Download it again.") from error
    pipe.transformer = None
    pipe.register_to_config(_name_or_path=str(files.folder))  # Messages name the user's folder.
    pipe.set_progress_bar_config(disable=True)
    return pipe


class PromptRunner:
    """Every run has the same embeddings, noise, scheduler and VAE, so only the transformer makes a difference."""

    def __init__(self, pipe: Any, family: Family, prompts: Sequence[str], settings: ImageSettings) -> None:
        """Raises InputError for a prompt that the pipeline would cut off."""
        self.pipe, self.settings = pipe, settings
        self.on_generation: Callable[[Job, Generation], None] = lambda job, generation: None
        traits, size = family.pipelines[type(pipe).__name__], parse_size(settings.size)
        video = {"num_frames": settings.frames} if settings.frames else {}
        guidance = traits.default_guidance(pipe, family.config)
        self.calls = [
            traits.arguments(pipe, prompt, size, settings.steps, settings.text_tokens, guidance) | video
            for prompt in prompts
        ]

    def encode_prompts(self, empty_transformer: nn.Module, inputs: Mapping[str, TensorSpec]) -> None:
        """Encode the prompts, then free the text encoders, which may be as large as the transformer.

        Each pipeline encodes in its own way, so it runs as far as its first step, and its embeddings are kept.
        Raises InputError if the pipeline fails, or the embeddings are not as wide as the bundle's fixed `inputs`.
        """

        def stop(_: nn.Module, __: Any, keywords: dict[str, Any]) -> NoReturn:
            for name in _EMBEDDINGS:
                if name in inputs and (width := keywords[name].shape[-1]) != (wanted := inputs[name].shape[-1]):
                    raise InputError(
                        f"The text encoders in {self.pipe.name_or_path} make {name} of width {width}, "
                        f"but the bundle takes {wanted}. {_USE_ITS_OWN}"
                    )
            raise _Encoded

        # A modular pipeline keeps its encoders instead, as does one whose calls were learned: it may use them anywhere.
        if keeps_embeddings := bool(inputs) and hasattr(self.pipe, "encode_prompt"):
            self.pipe.encode_prompt = cache(self.pipe.encode_prompt)
        with self._using(empty_transformer), empty_transformer.register_forward_pre_hook(stop, with_kwargs=True):
            for arguments in self.calls:
                try:
                    with suppress(_Encoded):
                        run_seeded(self.pipe, arguments, self.settings.seed)
                except InputError:
                    raise
                except ValueError as error:  # Such as for a scheduler that the pipeline cannot use.
                    raise InputError(
                        f"diffusers cannot run {self.pipe.name_or_path} ({first_line(error)}). {_USE_ITS_OWN}"
                    ) from error
        for name in self.pipe.components:
            if keeps_embeddings and name.startswith("text_encoder"):
                setattr(self.pipe, name, None)

    def jobs(self) -> list[Job]:
        """Every prompt, with the settings' seed and steps."""
        return [Job(index, self.settings.seed, self.settings.steps) for index in range(len(self.calls))]

    def generate(self, transformer: nn.Module, label: str, jobs: Sequence[Job] = ()) -> list[Generation]:
        """Run the pipeline with `transformer`, and return one generation for each job; by default, for each prompt."""
        jobs = jobs or self.jobs()
        total = sum(job.steps for job in jobs)
        with self._using(transformer), progress.task(f"Running the pipeline with {label}", total) as advance:
            generations = []
            for job in jobs:
                generations.append(self._generate(job, advance))
                self.on_generation(job, generations[-1])
            return generations

    def _generate(self, job: Job, advance: progress.Advance) -> Generation:
        latents = []

        def keep(pipe: Any, step: int, time: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
            latents.append(tensors["latents"].to("cpu", copy=True))
            advance(1)
            return {}

        models = (getattr(self.pipe, name, None) for name in TRANSFORMERS)
        counts = [count for model in models if (count := getattr(model, "step_cache", None))]

        def counted() -> tuple[int, int]:
            return sum(count.skipped for count in counts), sum(count.calls for count in counts)

        before = counted()
        arguments = self.calls[job.prompt] | {"num_inference_steps": job.steps, "callback_on_step_end": keep}
        clip, finite = seeded_clip(self.pipe, arguments, job.seed)
        skipped, calls = (now - then if counts else None for now, then in zip(counted(), before, strict=True))
        finite &= bool(latents[-1].isfinite().all())
        return Generation(torch.from_numpy(clip.frames), latents, finite, skipped, calls, clip.sound)

    @contextmanager
    def _using(self, transformer: nn.Module) -> Iterator[None]:
        self.pipe.transformer = transformer
        follow_scheduler(transformer, self.pipe)
        try:
            yield
        finally:
            self.pipe.transformer = None
