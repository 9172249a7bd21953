"""Chooses the runs of a weightless pipeline that show every kind of call, and how each size follows the request."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import cycle, product
from typing import Any

from trt_attn import progress
from trt_attn.errors import InputError, first_line
from trt_attn.exporter.arguments import by_name
from trt_attn.exporter.no_weights import with_values
from trt_attn.exporter.pipeline.calls import DTYPE, Run, in_dtype, is_sliced, record, weightless
from trt_attn.exporter.pipeline.source import SourcePipeline
from trt_attn.families import Family, FixedInputFamily, pipeline_for, pipelines
from trt_attn.families.base import TEXT, TEXT_TOKENS, Pictures, Ranges
from trt_attn.families.video import VIDEO_PIPELINES
from trt_attn.formats.bundle import Bundle
from trt_attn.formats.components import TRANSFORMER, TRANSFORMERS
from trt_attn.ops import dtypes
from trt_attn.sizes import Size

log = logging.getLogger(__name__)

Keywords = Mapping[str, Any]  # of a pipeline's call

# Some pipelines give quoted text to an encoder of its own.
_WORDS = '"Ada", a red boat on a lake by a small green house under a tall tree'.split()  # noqa: SIM905
_SHORT, _MEDIUM, _LONG = 8, 60, 180  # tokens in a prompt. The last is longer than any step of padding.
_PADDED = 128  # LTX-2 takes only multiples of it.
_SMALL, _WIDE, _TALL = Size(64, 128), Size(256, 192), Size(128, 256)  # No VAE tiles these, and no model pads them.
_PATCHES = (8, 16, 32, 64)
_IMAGES = dict.fromkeys(("image", "mask_image", "control_image"), Pictures(1))
_PICTURES_PER_PROMPT = ("num_images_per_prompt", "num_videos_per_prompt")


@dataclass(frozen=True)
class Request:
    """What one run asks for. A None leaves the pipeline's default."""

    size: Size | None
    frames: int | None
    padded: int | None
    prompts: tuple[int, ...] = (_SHORT,)  # how many tokens each has


@dataclass(frozen=True)
class Learned:
    runs: list[Run]
    patch: int  # each side of an image is a multiple of it
    ranges: Ranges  # for `build` by default
    makes_video: bool
    needs_image: bool

    def calls(self, name: str, path: str = "") -> list[tuple[Run, Any]]:
        """Each call of a component's submodule, with its run. Two transformers share the steps, and so their calls."""
        names = [other for other in TRANSFORMERS if other in self.runs[0].calls] if name in TRANSFORMERS else [name]
        return [(run, call) for run in self.runs for other in names for call in run.calls[other][path]]


def learn_calls(source: SourcePipeline, family: Family, variations: Sequence[Keywords] = ()) -> Learned:
    """Run the pipeline as it is, and with each of `variations`. Raises InputError if diffusers cannot."""
    with _opened(source, family) as prober, progress.task("Running the pipeline without weights"):
        if isinstance(family, FixedInputFamily):
            return _learn_components(prober, family)
        return _learn_all(prober, family, variations)


def calls_at(bundle: Bundle, size: Size, batch: int, text_tokens: int, frames: int = 1) -> list[dict[str, Any]]:
    """The distinct calls that a bundle's pipeline makes of its transformer for one request, with seeded values.

    The prompts fill half of `text_tokens`. Raises InputError if the source's pipeline is gone, or refuses the request.
    """
    manifest = bundle.manifest
    if not (manifest.source.pipeline and (folder := bundle.source_pipeline)):
        raise InputError(f"No pipeline is found around {bundle.source}, so the calls at {size} are unknown.")
    lengths = tuple(max(1, text_tokens // 2 - 3 * index) for index in range(batch))
    request = Request(size, frames if manifest.makes_video else None, text_tokens, lengths)
    with _opened(SourcePipeline(folder, None, [], needs_weights=False), manifest.family()) as prober:
        try:
            run = prober.run("", request, _IMAGES if manifest.source.pipeline.needs_image else {})
        except InputError as error:
            raise InputError(f"For {size}, {error}. Ask for a size that it takes.") from error
        model = prober.models[TRANSFORMER]
    made = (call for name in TRANSFORMERS for call in run.calls.get(name, {}).get("", ()))
    return [with_values(in_dtype(by_name(model, call), dtypes.TORCH[manifest.options.dtype])) for call in made]


class _Prober:
    def __init__(self, pipe: Any, models: Mapping[str, Any], source: SourcePipeline, round_trip: bool) -> None:
        self.pipe, self.models, self.source, self.round_trip = pipe, models, source, round_trip
        self.defaults = pipelines.defaults(pipe.__class__)

    def of_class(self, class_name: str) -> "_Prober":
        """A prober of another pipeline that has the same parts."""
        if class_name == type(self.pipe).__name__:
            return self
        pipe = pipelines.pipeline_class(class_name)(**self.pipe.components)
        pipe.set_progress_bar_config(disable=True)
        return _Prober(pipe, self.models, self.source, self.round_trip)

    def run(self, label: str, request: Request, changes: Keywords, variation: int = 0) -> Run:
        """Raises InputError if the pipeline fails."""
        try:
            texts = [self._prompt(tokens) for tokens in request.prompts]
            try:
                return self._run(Run(label, variation), request, texts, changes, as_list=len(texts) > 1)
            except ValueError:  # Some pipelines take one prompt at a time.
                if len(texts) == 1 or not self.defaults.keys() & {*_PICTURES_PER_PROMPT}:
                    raise
                return self._run(Run(label, variation), request, texts, changes, as_list=False)
        except Exception as error:  # The errors of diffusers and transformers share no base class.
            raise _failure(self.source, error) from error

    def attempt(self, label: str, request: Request, changes: Keywords, variation: int) -> Run | None:
        try:
            return self.run(label, request, changes, variation)
        except InputError as error:
            log.debug("No %s run: %s", label, error)
            return None

    def _run(self, run: Run, request: Request, texts: list[str], changes: Keywords, as_list: bool) -> Run:
        size = request.size or Size(self.defaults.get("width") or 1024, self.defaults.get("height") or 1024)
        arguments: dict[str, Any] = {
            "prompt": list(texts) if as_list else texts[0],
            "num_inference_steps": 3,  # Some schedulers count the end as a step, and a second step may use a cache.
            "num_frames": request.frames,
            "max_sequence_length": request.padded,
        }
        if request.size:
            area = math.prod(size)
            arguments |= size._asdict() | {"max_area": area, "output_resolution": math.isqrt(area)}
            arguments["use_resolution_binning"] = False
        arguments["image_crf"] = 0  # LTX-2 would compress a picture with PyAV, which changes no size.
        arguments |= {} if as_list else dict.fromkeys(_PICTURES_PER_PROMPT, len(texts))
        arguments |= {key: _pictures(x.number, size) for key, x in changes.items() if isinstance(x, Pictures)}
        arguments = {key: value for key, value in arguments.items() if key in self.defaults and value is not None}
        arguments |= {key: value for key, value in changes.items() if not isinstance(value, Pictures)}
        record(self.pipe, self.models, run, arguments, self.round_trip)
        if not any(run.calls[name][""] for name in TRANSFORMERS if name in run.calls):
            raise ValueError("it does not call its transformer")
        run.batch, (run.width, run.height) = len(texts), size
        run.frames = run.pixels[2] if len(run.pixels) == 5 else request.frames or 1
        run.text_tokens, run.prompt_tokens = request.padded or 0, max(map(self._count, texts))
        return run

    def _prompt(self, tokens: int) -> str:
        words = cycle(_WORDS)
        text = next(words)
        while self._count(text) < tokens and len(text) < 16 * tokens:
            text += f" {next(words)}"
        return text

    def _count(self, text: str) -> int:
        """Without a template, which would use up a short prompt's length."""
        tokenizers = (part for name, part in self.pipe.components.items() if "tokenizer" in name or name == "processor")
        tokenizer = next((getattr(part, "tokenizer", part) for part in tokenizers if part is not None), None)
        return len(tokenizer(text).input_ids) if tokenizer is not None else len(text.split())


@contextmanager
def _opened(source: SourcePipeline, family: Family) -> Iterator[_Prober]:
    models = {name: source.model(name, DTYPE) for name in source.models} | {TRANSFORMER: family.model(DTYPE)}
    with weightless(models):
        try:
            with source.files.readable() as folder:
                kind = pipelines.pipeline_class(source.files.class_name)
                pipe = pipelines.load_pipeline(kind, folder, dtype=DTYPE, variant=None, **models)
        except Exception as error:  # The errors of diffusers and transformers share no base class.
            raise _failure(source, error) from error
        pipe.set_progress_bar_config(disable=True)
        for model in models.values() if not isinstance(family, FixedInputFamily) else ():
            if is_sliced(model):  # as `load` will run it
                model.enable_slicing()
        # Other pipelines of a family share the VAE through `from_pipe`, so its encoder gets what its decoder can make.
        yield _Prober(pipe, models, source, round_trip=isinstance(family, FixedInputFamily))


def _failure(source: SourcePipeline, error: Exception) -> InputError:
    cause = first_line(error).rstrip(".")
    return InputError(f"diffusers cannot run the {source.files.class_name} in {source.files.folder} ({cause})")


def _learn_components(prober: _Prober, family: FixedInputFamily) -> Learned:
    """A small run and a larger one. Every size differs between them, each by a ratio of its own."""
    needs_image = prober.source.files.class_name not in family.pipelines
    changes = dict(_IMAGES) if needs_image else {}
    if family.config.get("pos_embed_seq_len"):  # Wan's model of a first and a last frame needs both.
        changes["last_image"] = Pictures(1)
    frames = 9  # These are three latent frames. The VAE's calls for any later one are like those for the third.
    small = Request(Size(3 * family.patch, 2 * family.patch), frames, 64, (_SHORT, 3))
    large = Request(Size(4 * family.patch, 5 * family.patch), frames, 80, (_SHORT, 3, 30))
    try:
        runs = [prober.run("small", small, changes), prober.run("large", large, changes)]
    except InputError as error:
        raise InputError(f"{error}, so its components' calls are unknown. Export it without --components.") from error
    learned = Learned(runs, family.patch, family.default_ranges, family.makes_video, needs_image)
    for run in runs:  # These graphs' ranges follow the text that the transformer gets.
        calls = (keywords for owner, (_, keywords) in learned.calls(TRANSFORMER) if owner is run)
        run.text_tokens = max(keywords[TEXT].shape[1] for keywords in calls)
    return learned


def _learn_all(prober: _Prober, family: Family, asked: Sequence[Keywords]) -> Learned:
    """For each variation, a base run and the runs that change it in one way each."""
    for key in (key for keywords in asked for key in keywords if key not in prober.defaults):
        raise InputError(f"--pipeline-arguments has {key}, which {prober.source.files.class_name} does not take.")
    base, first, given = _first_run(prober, asked)
    needs_image = "image" in given
    name = prober.source.files.class_name
    from_image = name in VIDEO_PIPELINES and VIDEO_PIPELINES[name].from_image
    with_image = prober.of_class(from_image) if from_image and "image" not in prober.defaults else prober
    declared = pipeline_for(name).variations
    if declared is None:
        declared = [{"image": Pictures(1)}] if "image" in with_image.defaults and not needs_image else []
    runs = [first]
    own = [{}, *(keywords for keywords in asked if keywords != given)]
    for index, (variation, users) in enumerate(product([{}, *declared], own)):
        changes, chosen = {**given, **variation, **users}, with_image if "image" in variation else prober
        if index:
            try:
                runs.append(chosen.run("base", base, changes, index))
            except InputError as error:
                if not variation:
                    raise InputError(f"With --pipeline-arguments {dict(users)}, {error}. Correct them.") from error
                log.warning("The bundle will not take %s, since with that %s.", " or ".join(variation), error)
                continue
        attempts = (chosen.attempt(label, request, changes, index) for label, request in _changed(base).items())
        runs += filter(None, attempts)
    patch, unguided = _unguided_runs(prober, base, given)
    makes_video = first.frames > 1
    ranges = family.default_ranges or _default_ranges(prober.defaults, first, patch, makes_video)
    return Learned(runs + unguided, patch, ranges, makes_video, needs_image)


def _first_run(prober: _Prober, asked: Sequence[Keywords]) -> tuple[Request, Run, Keywords]:
    """The smallest request that the pipeline takes, its run, and the further keywords that it needs."""
    defaults, vae = prober.defaults, prober.models.get("vae")
    ratios = (getattr(vae, "temporal_compression_ratio", None), getattr(vae, "config", {}).get("scale_factor_temporal"))
    step = next(filter(None, ratios), 4)
    counts = [2 * step + 1, 32 * step + 1, None] if "num_frames" in defaults else [None]
    longest = defaults.get("max_sequence_length")
    lengths = [min(_PADDED, longest // 2), None] if longest else [None]
    needs = [{}, *asked[:1], *([_IMAGES] if "image" in defaults else [])]
    failure = None
    for size, padded, given, frames in product((_SMALL, None), lengths, needs, counts):
        try:
            return (request := Request(size, frames, padded)), prober.run("base", request, given), given
        except InputError as error:
            failure = failure or error
    raise InputError(
        f"{failure}, so its transformer's calls are unknown. Give what the call needs with --pipeline-arguments, or "
        "pass the transformer's folder and a capture of its calls with --more-examples."
    ) from failure


def _changed(base: Request) -> dict[str, Request]:
    """The labels are those that `ranges` reads. The last two runs have prompts that need a mask."""
    wide, tall = (base.size and size for size in (_WIDE, _TALL))
    frames, padded = base.frames and 2 * base.frames - 1, base.padded and 2 * base.padded
    requests = {
        "wide": replace(base, size=wide),
        "tall": replace(base, size=tall),
        "longer": replace(base, frames=frames),
        "wide and longer": replace(base, size=wide, frames=frames),
        # A video's VAE often treats its first latent frame apart, so one or two of those take other paths.
        "one frame": replace(base, frames=base.frames and 1),
        "short": replace(base, frames=base.frames and (base.frames + 1) // 2),
        "padded": replace(base, padded=padded),
        "prompt": replace(base, padded=padded, prompts=(_LONG,)),
        "batch": replace(base, prompts=(_SHORT, _SHORT)),
        "two prompts": replace(base, prompts=(_MEDIUM, _SHORT)),
        "three prompts": Request(tall, _more_frames(base), padded, (_LONG, _SHORT, _MEDIUM)),
    }
    labels = {request: label for label, request in reversed(requests.items())}  # An image has no longer form.
    return {label: request for request, label in reversed(labels.items()) if request != base}


def _more_frames(base: Request) -> int | None:
    return base.frames and (3 * base.frames - 1) // 2


def _unguided_runs(prober: _Prober, base: Request, given: Keywords) -> tuple[int, list[Run]]:
    """The smallest step between the sides that the pipeline makes, and runs at such sides without guidance."""
    unguided = {key: 0.0 for key in prober.defaults if key.endswith("guidance_scale")}
    for patch in _PATCHES if base.size else ():
        size = Size(_SMALL.width + patch, _SMALL.height + patch)
        run = prober.attempt("unguided", replace(base, size=size, frames=_more_frames(base)), {**given, **unguided}, 0)
        if run and run.pixels[-2:] in ((), (size.height, size.width)):
            return patch, [run]
    return _PATCHES[-1], list(filter(None, [prober.attempt("unguided", base, {**given, **unguided}, 0)]))


def _default_ranges(defaults: Keywords, first: Run, patch: int, makes_video: bool) -> Ranges:
    """An image model's usual ranges, or one video of the pipeline's own size and length."""
    ranges = Ranges(text_tokens=f"1..{defaults.get('max_sequence_length') or TEXT_TOKENS}")
    if not makes_video:
        return ranges
    size = Size(defaults.get("width") or 1280, defaults.get("height") or 720 // patch * patch)
    frames = max(defaults.get("num_frames") or 121, first.frames)
    return ranges._replace(size=f"{patch}x{patch}..{size}", batch=1, frames=f"1..{frames}")


def _pictures(count: int, size: Size) -> Any:
    import PIL.Image

    pictures = [PIL.Image.new("RGB", (max(64, size.width), max(64, size.height))) for _ in range(count)]
    return pictures[0] if count == 1 else pictures
