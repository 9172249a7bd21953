"""A GPU for PyTorch whose memory is the host's. It shows where tensors lie, and refuses to mix them as CUDA does."""

from collections import Counter

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trt_attn.backends import memory
from trt_attn.exporter import pytorch_model

GPU = torch.device("cuda", 0)
_MAY_MIX = {"__getitem__", "copy_", "__set__", "_has_compatible_shallow_copy_type"}


def _on_gpu(x):
    return getattr(x.untyped_storage(), "on_gpu", False)


def _placed(result, on_gpu):
    for x in tree_leaves(result) if on_gpu else ():
        if isinstance(x, Tensor) and not x.is_meta:
            x.untyped_storage().on_gpu = True
    return result


class StandInGpu(TorchFunctionMode):
    def __init__(self, monkeypatch):
        super().__init__()
        self.products = Counter()  # linear layers, by whether they ran on it, and by the setting for TF32
        for module in ("comparison.one_graph", "comparison.images", "exporter.pytorch_model"):
            monkeypatch.setattr(f"trt_attn.{module}.pytorch_device", lambda: GPU)
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**36, 2**36))
        monkeypatch.setattr(memory, "on_gpu", lambda index: memory.GpuMemory(2**36, 2**36))
        run = pytorch_model.SteppedRun._run

        def in_thread(*arguments):
            with self:
                run(*arguments)

        monkeypatch.setattr(pytorch_model.SteppedRun, "_run", in_thread)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func == Tensor.device.__get__:
            return GPU if _on_gpu(args[0]) else func(*args)
        if func is Tensor.cpu:
            return self._to(args[0], "cpu")
        if func in (Tensor.to, Tensor.type_as):
            return self._to(*args, **kwargs)
        if func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if (device := kwargs.get("device")) is not None:
            on_gpu = torch.device(device).type == "cuda"
            return _placed(func(*args, **kwargs | {"device": "cpu" if on_gpu else device}), on_gpu)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if on_gpu := any(map(_on_gpu, tensors)):
            assert func is not Tensor.numpy, "NumPy cannot read the GPU's memory"
            assert func.__name__ in _MAY_MIX or all(_on_gpu(x) or not x.ndim for x in tensors), f"{func} mixes devices"
        if func is torch.nn.functional.linear:
            self.products[on_gpu, torch.backends.cuda.matmul.fp32_precision] += 1
        return _placed(func(*args, **kwargs), on_gpu and func is not Tensor.copy_)

    def _to(self, x, *args, copy=False, **kwargs):
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor) and _on_gpu(args[0]):
            device = GPU
        on_gpu = _on_gpu(x) if device is None else device.type == "cuda"
        return _placed(x.to(None if on_gpu else device, dtype, copy=copy or on_gpu != _on_gpu(x)), on_gpu)
