"""Compares the images that a pipeline makes with the bundle and with PyTorch's transformer, one in memory at a time."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch

from trt_attn import progress
from trt_attn.backends import gpu_needs, gpu_plan, memory
from trt_attn.backends.base import Backend
from trt_attn.backends.choice import open_backend
from trt_attn.backends.gpu_plan import GpuPlan
from trt_attn.backends.shared_weights import SharedMemory
from trt_attn.backends.step import Step
from trt_attn.comparison import similarity
from trt_attn.comparison.inputs import shape_within
from trt_attn.comparison.perceptual import Lpips, load_lpips
from trt_attn.comparison.pipeline import Generation, Job, PromptRunner, load_pipeline
from trt_attn.comparison.report_data import ImageResult, ImageSettings, Score
from trt_attn.errors import InputError, RequirementError, check_count
from trt_attn.exporter.checkpoint import Checkpoint, pipeline_files
from trt_attn.exporter.device import pytorch_device, release_memory
from trt_attn.exporter.pytorch_model import StreamedModel, cast_floats, checked_model, loaded_model
from trt_attn.families import Family, pipeline_for
from trt_attn.families.base import TEXT_TOKENS
from trt_attn.families.video import VIDEO_PIPELINES, video_traits
from trt_attn.formats.bundle import AnyPath, Bundle
from trt_attn.formats.component_index import ComponentIndex
from trt_attn.formats.components import TRANSFORMERS, components
from trt_attn.formats.gpu_needs import GpuNeeds
from trt_attn.formats.tuning import Skipping, Tuned
from trt_attn.lora import merged, text_encoder
from trt_attn.ops import dtypes
from trt_attn.ops.accuracy import relative_error
from trt_attn.runtime import model_of
from trt_attn.runtime.placement import place_pipeline
from trt_attn.sizes import Size
from trt_attn.skipping.config import ForecastConfig

log = logging.getLogger(__name__)

_MAX_STEPS = _MAX_FRAMES = 1000
_SECOND = TRANSFORMERS[1]
_SHORT_VIDEO = 9  # frames, which suits a VAE that shrinks time by 4 or by 8
_ROOM = 1.1  # times the weights, for the activations and the VAE


@dataclass(frozen=True)
class ImageOptions:
    """The options for comparing images. The constructor raises InputError for a bad value."""

    prompts: Sequence[str]
    steps: int | None
    cache_threshold: float | None
    min_psnr: float | None
    pipeline: AnyPath | None
    forecast: float | ForecastConfig | None = None
    frames: int | None = None
    sparsity: float | None = None

    def __post_init__(self) -> None:
        for name in ("steps", "cache_threshold", "forecast", "min_psnr", "pipeline", "frames"):
            if not self.prompts and getattr(self, name) is not None:
                raise InputError(f"--{name.replace('_', '-')} is for comparing images. Add --prompt TEXT.")
        for prompt in self.prompts:
            if not isinstance(prompt, str) or prompt != prompt.encode(errors="replace").decode():
                raise InputError(f"--prompt is {prompt!r}; use text in UTF-8.")
        check_count("--steps", self.steps, _MAX_STEPS)
        check_count("--frames", self.frames, _MAX_FRAMES)
        Skipping.of_options(self.forecast, self.cache_threshold)
        least = self.min_psnr
        if least is not None and (isinstance(least, bool) or not isinstance(least, Real) or not 0 <= least < math.inf):
            raise InputError(f"--min-psnr is {least!r}; use a finite number of decibels, 0 or more, like 30.")

    @property
    def skipping(self) -> Skipping:
        return Skipping.chosen(None, self.forecast, self.cache_threshold, self.sparsity)

    def or_tuned(self, tuned: Tuned | None) -> "ImageOptions":
        """These options, with what `tune` chose wherever they say nothing."""
        skipping = Skipping.chosen(tuned, self.forecast, self.cache_threshold, self.sparsity)
        if tuned is None or not self.prompts:
            return replace(self, sparsity=skipping.sparsity)
        return replace(self, steps=self.steps or tuned.steps, **dict(skipping))

    def find_pipeline(self, bundle: Bundle, checkpoint: Checkpoint) -> pipeline_files.PipelineFiles:
        try:
            files = pipeline_files.find(bundle, self.pipeline, checkpoint.path)
        except pipeline_files.NoPipeline as reason:
            raise InputError(f"--prompt needs the model's text encoders and VAE, but {reason}.") from reason
        if files.exported:
            raise InputError(f"--pipeline is for PyTorch's side, and {files.folder} is a bundle. Give its source.")
        return files


class ImageComparison:
    def __init__(self, backend: Backend, checkpoint: Checkpoint, family: Family, options: ImageOptions) -> None:
        self.backend, self.checkpoint, self.family, self.options = backend, checkpoint, family, options
        self.manifest, self.device = backend.bundle.manifest, pytorch_device()
        self.dtype = dtypes.TORCH[self.manifest.options.dtype]
        self.notes: list[str] = []
        self._second: Checkpoint | None = None  # of Wan 2.2's second transformer, if the bundle has that

    def run(
        self, files: pipeline_files.PipelineFiles, size: Size | None, seed: int
    ) -> tuple[ImageSettings, list[ImageResult]]:
        """Generate and score each prompt's images. The bundle runs first, since it may refuse the pipeline's calls."""
        bundle = self.backend.bundle
        own_files = pipeline_files.find(bundle, bundle.path) if ComponentIndex.in_folder(bundle.path) else None
        if second := components(bundle).get(_SECOND):
            self._second = Checkpoint.behind(second.bundle, files.folder / _SECOND, merged.stored(second.bundle))
        runner = self.prepared(own_files or files, size, seed)
        release_memory()
        ours, uncached, plain = self._with_bundle(runner)
        if own_files:
            self.notes.append(f"The bundle's images are made with its own {', '.join(own_files.exported)} too.")
            del runner
            release_memory()
            runner = self.prepared(files, size, seed)
        release_memory()
        baseline = self.with_pytorch(runner)
        release_memory()
        reference = self._with_fp32(runner)
        lpips = load_lpips(self.notes)
        results = [
            ImageResult(
                prompt=prompt,
                **vars(score := _score(ours[index], baseline[index], lpips)),
                passed=score.lowest_psnr >= (self.options.min_psnr or 0),  # NaN fails.
                noise_floor=_score(baseline[index], reference[index], lpips) if reference else None,
                uncached=_score(uncached[index], baseline[index], lpips) if uncached else None,
                skipped=ours[index].skipped,
                calls=ours[index].calls,
                pytorch_pixels=baseline[index].pixels.numpy(),
                bundle_pixels=ours[index].pixels.numpy(),
                pytorch_sound=baseline[index].sound,
                bundle_sound=ours[index].sound,
                plain=replace(_score(plain[index], baseline[index], lpips), drift=[]) if plain else None,
                plain_steps=_computed_steps(ours[index], runner.settings.steps) if plain else None,
                plain_pixels=plain[index].pixels.numpy() if plain else None,
            )
            for index, prompt in enumerate(self.options.prompts)
        ]
        for owner, generations in (("The bundle's", ours), ("PyTorch's", baseline), ("PyTorch's fp32", reference)):
            if not all(generation.finite for generation in generations):
                advice = " Export with --dtype bf16, which has more range." if self.dtype == torch.float16 else ""
                self.notes.append(f"{owner} output has NaN or Inf, so it has no score.{advice}")
        return runner.settings, results

    def prepared(self, files: pipeline_files.PipelineFiles, size: Size | None, seed: int) -> PromptRunner:
        """Load the pipeline, and encode the prompts."""
        options, backend = self.options, self.backend
        longest = TEXT_TOKENS if self.manifest.has_fixed_inputs else pipeline_for(files.class_name).max_sequence_length
        size, _, text_tokens, frames = shape_within(size, 1, self.manifest.patch, backend.bounds, longest)
        video_frames = self._frames(files, frames)
        frames = (video_frames + 3) // 4 if video_frames else frames
        skipping = options.skipping
        if skipping.cache_threshold is not None and (reason := backend.why_unsplittable()):
            raise InputError(f"Cannot use --cache-threshold: {reason}.")
        plan = self._plan(files, size, text_tokens, frames)
        backend.weight_budget = plan.weight_budget
        empty = checked_model(self.checkpoint, self.family, self.dtype)
        left_out = [_SECOND] if self._second else []  # PyTorch's is loaded with the first, and has its LoRAs merged.
        with progress.task("Loading the text encoders and the VAE"):
            pipe = load_pipeline(files, empty, self.dtype, backend.name, self.family.makes_video, left_out)
        # Merge the LoRAs' text-encoder weights too, as the server does.
        text_encoder.merge(
            pipe, [(adapter.file, adapter.scale) for adapter in self.checkpoint.adapters], files.exported
        )
        settings = ImageSettings(
            size=str(size),
            frames=video_frames,
            fps=traits.fps if (traits := video_traits(pipe)) else None,
            steps=options.steps or self.family.pipelines[files.class_name].default_steps(pipe, self.family.config),
            text_tokens=text_tokens,
            seed=seed % 2**63,
            cache_threshold=skipping.cache_threshold,
            forecast=skipping.forecast,
            sparsity=skipping.sparsity,
            min_psnr=None if options.min_psnr is None else float(options.min_psnr),
        )
        runner = PromptRunner(pipe, self.family, options.prompts, settings)
        with progress.task("Encoding the prompts"):
            place_pipeline(pipe, self.device, plan.text_encoders_on_host)
            runner.encode_prompts(empty, self.manifest.inputs if self.manifest.has_fixed_inputs else {})
        return runner

    def _frames(self, files: pipeline_files.PipelineFiles, latent_frames: int) -> int | None:
        """The videos' length: as asked, or else short. None for images. Raises InputError for one that cannot be."""
        asked, traits = self.options.frames, VIDEO_PIPELINES.get(files.class_name)
        if not self.family.makes_video:
            if asked:
                raise InputError(f"--frames is for videos, and {files.class_name} makes images. Leave it out.")
            return None
        if traits is None:
            return asked or _SHORT_VIDEO
        if asked:
            traits.check_frames(asked)
        return asked or traits.nearest_frames(1 + traits.frame_step * (latent_frames - 1))

    def _plan(self, files: pipeline_files.PipelineFiles, size: Size, text_tokens: int, frames: int) -> GpuPlan:
        """Raises RequirementError if the bundle and the pipeline's other parts do not fit the machine together."""
        backend, rows_and_columns = self.backend, size.grid(self.manifest.patch)
        sizes = {"batch": 1, "text_tokens": text_tokens, "image_tokens": math.prod(rows_and_columns)}
        sizes |= dict(zip(("latent_height", "latent_width"), (2 * count for count in rows_and_columns), strict=True))
        sizes["latent_frames"] = frames
        if reason := backend.too_large(sizes):
            raise RequirementError(
                f"--prompt runs the whole model, which does not fit on {backend.name}: {reason}. "
                "Leave it out to check a block at a time."
            )
        if self.device.type != "cuda":
            return GpuPlan({})
        needs = backend.gpu_needs({name: [count] for name, count in sizes.items()})
        needs = needs or GpuNeeds(weights=0, per_token=0, ranges={}, patch=self.manifest.patch)
        exported = {} if backend.name == "ort-cpu" else files.exported
        parts = gpu_needs.for_pipeline(
            files.paths(), backend.bundle, math.prod(size), exported, backend.name == "ort-cuda"
        )
        available = memory.available_on_gpu(self.device.index)
        return gpu_plan.plan(needs.model_copy(update={"pipeline": parts}), available, f"--prompt at {size}")

    def _with_bundle(self, runner: PromptRunner) -> tuple[list[Generation], list[Generation], list[Generation]]:
        """Generate as asked and, if that skips steps, also with all steps and with only as many as were computed.

        Unlike `load`, this accepts an edited bundle.
        """
        bundle = self.backend.bundle
        backends = [self.backend, *(open_backend(graph, self.backend.name) for graph in bundle.graphs()[1:])]
        shared = SharedMemory()  # It is freed with the model.
        with progress.task("Loading the bundle"):
            model = model_of(bundle, [Step.open(own.sharing(shared), own.bundle.shared_model) for own in backends])
        model.ignore_text_encoder_keys()  # `prepared` has merged them.
        uncached = runner.generate(model, "the bundle")
        if not (skipping := self.options.skipping).skips:
            return uncached, [], []
        models = [model, runner.pipe.transformer_2] if self._second else [model]
        for transformer in models:
            skipping.apply(transformer)
        ours = runner.generate(model, f"the bundle and {skipping}")
        for transformer in models:
            Skipping().apply(transformer)
        if not skipping.skips_steps:
            return ours, uncached, []
        fewer = [job._replace(steps=_computed_steps(ours[job.prompt], job.steps)) for job in runner.jobs()]
        return ours, uncached, runner.generate(model, "the bundle and as many plain steps", fewer)

    def with_pytorch(self, runner: PromptRunner, jobs: Sequence[Job] = ()) -> list[Generation]:
        label = f"PyTorch in {self.manifest.options.dtype}"
        if not (reason := self._too_large(self.dtype)):
            try:
                return self._generate(runner, lambda checkpoint: self._loaded(checkpoint, self.dtype), label, jobs)
            except torch.OutOfMemoryError:
                reason = "the GPU ran out of memory"
        log.warning("PyTorch will read each block's weights again at every step, which is slow: %s.", reason)
        release_memory()
        return self._generate(runner, self._streamed, label, jobs)

    def _generate(
        self, runner: PromptRunner, load: Callable[[Checkpoint], Any], label: str, jobs: Sequence[Job] = ()
    ) -> list[Generation]:
        """Generate with the model that `load` makes of each transformer's checkpoint."""
        if self._second is None:
            return runner.generate(load(self.checkpoint), label, jobs)
        runner.pipe.transformer_2 = load(self._second)
        try:
            return runner.generate(load(self.checkpoint), label, jobs)
        finally:
            runner.pipe.transformer_2 = None

    def _with_fp32(self, runner: PromptRunner) -> list[Generation]:
        """Generate with only the transformer in fp32. A whole pipeline in fp32 would draw other noise from the seed."""
        if self.dtype == torch.float32:
            self.notes.append("The bundle is fp32, so PyTorch's own image is the reference and has no noise floor.")
            return []
        if not (reason := self._too_large(torch.float32)):
            try:
                return self._generate(runner, self._widened, "PyTorch in fp32")
            except torch.OutOfMemoryError:
                reason = "the GPU ran out of memory"
        self.notes.append(f"The noise floor was not measured, since PyTorch's model does not fit in fp32: {reason}.")
        return []

    def _streamed(self, checkpoint: Checkpoint) -> Any:
        return StreamedModel(checkpoint, self.family, self.dtype).self_loading()

    def _widened(self, checkpoint: Checkpoint) -> Any:
        model = self._loaded(checkpoint, torch.float32)
        model.register_forward_pre_hook(lambda _, *call: cast_floats(call, torch.float32), with_kwargs=True)
        model.register_forward_hook(lambda _, __, output: cast_floats(output, self.dtype))
        return model

    def _loaded(self, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        with progress.task(f"Loading the checkpoint in {dtypes.name_of(dtype)}"):
            return loaded_model(checkpoint, self.family, dtype, self.device)

    def _too_large(self, dtype: torch.dtype) -> str | None:
        checkpoints = filter(None, (self.checkpoint, self._second))
        elements = sum(math.prod(weight.shape) for checkpoint in checkpoints for weight in checkpoint.tensors.values())
        return memory.short_on(self.device, int(_ROOM * elements * dtype.itemsize))


def _computed_steps(generation: Generation, steps: int) -> int:
    """How many plain steps make as many calls as this generation computed. A step may be several calls."""
    return max(1, round(steps * (1 - (generation.skipped or 0) / (generation.calls or 1))))


def _score(actual: Generation, expected: Generation, lpips: Lpips | None) -> Score:
    drift = list(map(relative_error, actual.latents, expected.latents))
    if not (actual.finite and expected.finite):
        return Score(math.nan, math.nan, False, drift)
    psnr = similarity.psnr(actual.pixels, expected.pixels)
    distance = lpips(actual.pixels, expected.pixels) if lpips else None
    frames = similarity.frame_psnrs(actual.pixels, expected.pixels) if len(actual.pixels) > 1 else []
    sounds = [torch.from_numpy(side.sound.samples) for side in (actual, expected) if side.sound]
    sound = similarity.sound_psnr(*sounds) if sounds else None
    is_identical = psnr == math.inf and sound in (None, math.inf)
    ssim = similarity.ssim(actual.pixels, expected.pixels)
    return Score(psnr, ssim, is_identical, drift, lpips=distance, frame_psnrs=frames, sound_psnr=sound)
