"""What a model needs of a GPU's memory. A deployment stores it, so that `serve` can plan without reading the graph."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from trt_attn.formats.schema import Schema


class PipelineNeeds(Schema):
    """The memory needs of the pipeline's parts around the transformer, in bytes."""

    text_encoders: NonNegativeInt  # those in PyTorch
    exported: dict[str, NonNegativeInt] = {}  # the weights of each component but the VAE that is a bundle, by name
    largest_layer: NonNegativeInt  # of the text encoders, which is on the GPU even while the rest wait on the host
    vae: NonNegativeInt  # its weights
    per_pixel: NonNegativeInt  # the VAE's activations
    most_pixels: PositiveInt  # of one image, or of the frames that the VAE decodes at once


class GpuNeeds(Schema):
    """A model's memory needs, in bytes. All sizes but those of the weights are estimates."""

    weights: NonNegativeInt
    quantized_weights: dict[str, NonNegativeInt] = {}  # `weights` in each smaller format that the GPU has
    quantized_per_token: dict[str, NonNegativeInt] = {}  # the same for `per_token`
    lora_inputs: NonNegativeInt = 0
    per_token: NonNegativeInt  # the activations
    ranges: dict[str, tuple[PositiveInt, PositiveInt]]  # of the graph's dynamic dimensions
    patch: PositiveInt
    ranges_set_by: Literal["build", "deploy"] | None = None  # the command that could narrow `ranges`
    streaming: Literal["on", "off", "unsupported"] = "unsupported"
    pipeline: PipelineNeeds | None = None
    instances: PositiveInt = 1
    shares_weights: bool = False  # between the instances
    processes_per_instance: NonNegativeInt = 0  # with a CUDA context, besides the main process
    builder: NonNegativeInt = 0  # for timing tactics
