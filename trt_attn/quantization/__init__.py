"""Linear layers in FP8, INT8 and NVFP4: their numbers, their weights, and what they compute."""

from trt_attn.quantization.numbers import FORMATS
from trt_attn.quantization.weights import QuantizedWeight

__all__ = ["FORMATS", "QuantizedWeight"]
