"""Decides what goes on the GPU before any work starts, or says what to change so that it fits."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, product

from trt_attn.backends.limits import options_for
from trt_attn.errors import RequirementError
from trt_attn.families.dimensions import with_derived
from trt_attn.formats.gpu_needs import GpuNeeds

PROCESS_BYTES = 600_000_000  # a CUDA context, and the kernels of cuBLAS, cuDNN and TensorRT
_STREAMING_BYTES = 1_000_000_000  # where TensorRT stages streamed weights
_USUAL_SIDE, _SIDE_STEP = 1024, 256  # No smaller image is suggested, unless the user asked for one.


class DoesNotFit(RequirementError):
    """The message has the numbers, and the smallest change that would fit."""


@dataclass(frozen=True)
class GpuPlan:
    parts: dict[str, int]  # bytes, by what they are for
    text_encoders_on_host: bool = False  # Each layer then goes to the GPU only while it runs.
    weight_budget: int | None = None  # the bytes that an engine which streams weights may keep on the GPU

    @property
    def total(self) -> int:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{gigabytes(size)} for {name}" for name, size in self.parts.items() if size >= 5e7)
        return f"about {gigabytes(self.total)} of GPU memory ({parts})"

    def compromises(self) -> str:
        """One sentence, with a leading space, for each choice in this plan that costs speed."""
        sentences = " The text encoders wait in host memory between prompts." * self.text_encoders_on_host
        if self.weight_budget is not None:
            sentences += f" The engine keeps up to {gigabytes(self.weight_budget)} of its weights on the GPU."
        return sentences


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def tokens_in(dimensions: Mapping[str, int]) -> int:
    """The number of tokens in one call, summed over the batch."""
    sizes = with_derived(dimensions)
    return sizes.get("batch", 1) * sizes.get("all_tokens", sizes.get("tokens", 1))


def plan(needs: GpuNeeds, available: int, subject: str) -> GpuPlan:
    """Return the fastest placement within `available` bytes. Raises DoesNotFit, with a sentence about `subject`."""
    if placement := _fitting(needs, available):
        return placement
    raise DoesNotFit(
        f"{subject} needs {least(needs)}, but the GPU has {gigabytes(available)} for it. {_remedy(needs, available)}"
    )


def most(needs: GpuNeeds) -> GpuPlan:
    """The plan that uses the most GPU memory: everything stays on the GPU."""
    return _placed(needs, text_encoders_on_host=False, weights=needs.weights)


def least(needs: GpuNeeds) -> GpuPlan:
    """The plan that uses the least GPU memory: everything that can wait in host memory does."""
    weights = min(needs.weights, _STREAMING_BYTES) if needs.streaming == "on" else needs.weights
    return _placed(needs, bool(needs.pipeline and needs.pipeline.text_encoders), weights)


def _fitting(needs: GpuNeeds, available: int) -> GpuPlan | None:
    """Text encoders run once for an image and the transformer at every step, so the encoders leave the GPU first."""
    streams, smallest = needs.streaming == "on", least(needs)
    for candidate in (most(needs), _placed(needs, smallest.text_encoders_on_host, needs.weights)):
        if candidate.total <= available:
            return GpuPlan(candidate.parts, candidate.text_encoders_on_host, needs.weights if streams else None)
    if smallest.total > available:
        return None
    budget = (available - smallest.total) // needs.instances
    parts = _placed(needs, smallest.text_encoders_on_host, budget + _STREAMING_BYTES).parts
    return GpuPlan(parts, smallest.text_encoders_on_host, budget)


def _placed(needs: GpuNeeds, text_encoders_on_host: bool, weights: int) -> GpuPlan:
    largest = {name: high for name, (_, high) in needs.ranges.items()}
    count = needs.instances
    parts = {
        "weights": weights * (1 if needs.shares_weights else count),
        "LoRAs": needs.lora_inputs * count,
        "activations": needs.per_token * tokens_in(largest) * count,
    }
    if pipeline := needs.pipeline:
        pixels = min(pipeline.most_pixels, largest.get("image_tokens", pipeline.most_pixels) * needs.patch**2)
        parts["text encoders"] = (pipeline.largest_layer if text_encoders_on_host else pipeline.text_encoders) * count
        parts |= {name: size * count for name, size in pipeline.exported.items()}  # A backend cannot offload layers.
        parts["the VAE"] = (pipeline.vae + pipeline.per_pixel * pixels) * count
    parts["TensorRT's builder"] = needs.builder
    parts["CUDA"] = PROCESS_BYTES * (1 + needs.processes_per_instance * count)
    return GpuPlan(parts, text_encoders_on_host)


@dataclass(frozen=True)
class _Change:
    command: str
    option: str
    apply: Callable[[GpuNeeds], GpuNeeds]


def _remedy(needs: GpuNeeds, available: int) -> str:
    """Say which options would fit. Streaming slows every step, so it is offered only if it saves another change."""
    options = [changes for changes in _changes(needs) if changes]
    remedies = [_smallest(needs, available, options)]
    if needs.streaming == "off":
        streamed = _smallest(needs.model_copy(update={"streaming": "on"}), available, options)
        if streamed is not None and (remedies[0] is None or len(streamed) < len(remedies[0])):
            remedies.append((*streamed, _Change("build", "--weight-streaming (which is slower)", lambda same: same)))
    is_learned = needs.ranges_set_by and not needs.ranges and needs.per_token
    smaller = f" A smaller --size, --frames or --batch for {needs.ranges_set_by} needs less." if is_learned else ""
    if not (descriptions := [_described(changes) for changes in remedies if changes]):
        return f"Use a GPU with more memory, or stop what else is using this one.{smaller}"
    return f"It would fit after {'; or after '.join(descriptions)}.{smaller}"


def _smallest(needs: GpuNeeds, available: int, options: Sequence[Sequence[_Change]]) -> Sequence[_Change] | None:
    """The fewest changes that fit. Among equally few, the later and costlier options are changed the least."""
    for count in range(len(options) + 1):
        # A choice holds one grade per option, last option first. Grade 0 leaves an option unchanged.
        choices = [
            grades
            for chosen in combinations(range(len(options)), count)
            for grades in product(
                *(range(1, len(options[at]) + 1) if at in chosen else [0] for at in reversed(range(len(options))))
            )
        ]
        for grades in sorted(choices):
            changes = [option[grade - 1] for option, grade in zip(options, reversed(grades), strict=True) if grade]
            if _fitting(reduce(lambda changed, change: change.apply(changed), changes, needs), available):
                return changes
    return None


def _described(changes: Sequence[_Change]) -> str:
    commands = {
        command: [change.option for change in changes if change.command == command]
        for command in ("export", "build", "deploy")
    }
    return " and ".join(f"{command} with {' '.join(options)}" for command, options in commands.items() if options)


def _changes(needs: GpuNeeds) -> Iterator[list[_Change]]:
    """Yield each option's possible changes, mildest first. The options that cost a user least come first."""

    def setting(command: str, option: str, **update: object) -> _Change:
        return _Change(command, option, lambda needs: needs.model_copy(update=update))

    def narrowing(option: str, **highs: int) -> _Change:
        ranges = {name: (needs.ranges[name][0], high) for name, high in highs.items()}
        return _Change(
            str(needs.ranges_set_by),
            f"--{option} {options_for(ranges, needs.patch)[option]}",
            lambda needs: needs.model_copy(update={"ranges": needs.ranges | ranges}),
        )

    def below(name: str) -> range:
        low, high = needs.ranges.get(name, (1, 1))
        return range(high - 1, low - 1, -1)

    yield [setting("deploy", f"--instances {count}", instances=count) for count in range(needs.instances - 1, 0, -1)]
    if needs.ranges_set_by:
        yield [narrowing("batch", batch=batch) for batch in below("batch")[-16:]]
        yield [narrowing("frames", latent_frames=frames) for frames in below("latent_frames")]
        yield [narrowing("size", **highs) for highs in _smaller_sizes(needs.ranges, needs.patch)]
    yield [
        setting("export", f"--quantize {name}", weights=size, per_token=needs.quantized_per_token[name])
        for name, size in needs.quantized_weights.items()
    ]


def _smaller_sizes(ranges: Mapping[str, tuple[int, int]], patch: int) -> Iterator[dict[str, int]]:
    if "latent_height" in ranges:  # A video has few usual sizes, so only the smallest is offered.
        yield {side: ranges[side][0] for side in ("latent_height", "latent_width")}
    elif "image_tokens" in ranges:
        low, high = ranges["image_tokens"]
        for side in reversed(range(_USUAL_SIDE, math.isqrt(high) * patch + 1, _SIDE_STEP)):
            if low <= (tokens := (side // patch) ** 2) < high:
                yield {"image_tokens": tokens}
