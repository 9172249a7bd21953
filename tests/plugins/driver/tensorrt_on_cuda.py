"""The stand-in TensorRT, with each fused node in the real plugin library, on the stand-in driver."""

from tests.plugins.tensorrt.library_host import LibraryLayer, Refused
from tests.runtime.stand_ins import Cuda, pretend_tensorrt
from trt_attn.errors import RequirementError
from trt_attn.ops import flash_attention, norm_rope_attention
from trt_attn.plugins.cuda import selfcheck

STREAM = 55


def pretend(monkeypatch):
    """Returns the stand-in's `World`."""

    def run_fused(node, inputs, stream):
        try:
            return LibraryLayer(world.trt, node, inputs).run(stream=stream)
        except Refused as error:
            raise RequirementError(f"TensorRT could not run the engine: {error} failed.") from error

    monkeypatch.setattr(selfcheck, "failure", lambda *_: None)  # cases_selfcheck.py runs the real one.
    # One block a sample keeps the proof short in the interpreter.
    monkeypatch.setattr(flash_attention, "_SAMPLE_QUERIES", 20)
    monkeypatch.setattr(norm_rope_attention, "_SAMPLE_IMAGE", 9)
    monkeypatch.setattr(norm_rope_attention, "_SAMPLE_TEXT", 5)
    cuda = Cuda(monkeypatch, real_driver=True)
    cuda.current = cuda.stream(STREAM)
    world = pretend_tensorrt(monkeypatch, cuda, run_fused=run_fused)
    return world
