"""Stored repositories of a module name this class here."""

from trt_attn.serving.transformer import TritonPythonModel as TritonPythonModel
