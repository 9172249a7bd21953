"""A GPU and a CuPy that forward to the interpreter, for the thin code between the launch plan and the driver."""

from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

from tests.plugins.cuda.interpreted import load
from tests.ptx import GlobalMemory, TiledMap, Trap
from tests.ptx.launches import host_arguments
from tests.ptx.tensors import as_bytes
from trt_attn.plugins.cuda import compiler, device, launcher, selfcheck, trial


def pretend_gpu(monkeypatch, arch="sm_80", name="Interpreter", driver_version=(13, 9)):
    gpu = device.Gpu(0, name, arch, driver_version)
    monkeypatch.setattr(device, "gpus", lambda: (gpu,))
    monkeypatch.setattr(device, "current_gpu", lambda: gpu)
    monkeypatch.setattr(selfcheck, "failure", lambda *_: None)  # tests/plugins/driver runs the real one.
    return gpu


class InterpretedCuPy:
    """Has the members of `cupy.cuda` that the launcher uses, with the signatures that they have in CuPy 14.

    Unless there is a `driver`, it also answers what the launcher asks of that, for a GPU with room for one cluster.
    """

    def __init__(self, monkeypatch, driver=False):
        self.tensors, self.launches, self._ptx, self._shared_limit = [], [], {}, {}
        self.driver = SimpleNamespace(funcSetAttribute=self._set_attribute)
        self.Device = lambda index: nullcontext()

        def compile_and_remember(variant):
            binary = compiler.compile_variant(variant)
            self._ptx[binary.cubin] = binary.ptx
            return binary

        monkeypatch.setattr(launcher, "_cupy", lambda: SimpleNamespace(cuda=self))
        monkeypatch.setattr(launcher, "compile_variant", compile_and_remember)
        for name in ("_function", "_resident_blocks", "_encoded"):
            monkeypatch.setattr(launcher, name, cache(getattr(launcher, name).__wrapped__))
        if not driver:
            monkeypatch.setattr(launcher, "has_context", lambda: True)
            monkeypatch.setattr(launcher, "resident_blocks", lambda *facts: facts[-1])
            monkeypatch.setattr(trial, "encode_tensor_map", _encode)

    def Module(self):
        module = SimpleNamespace()
        module.load = lambda cubin: setattr(module, "program", load(self._ptx[cubin]))
        module.get_function = lambda name: _Function(self, module.program, name)
        return module

    def _set_attribute(self, function, attribute, value):
        assert attribute == 8
        self._shared_limit[function] = value


def _encode(address, element_bytes, sizes, strides, box, swizzle, offset):
    return bytes(TiledMap(address + offset, element_bytes, sizes, strides, box, swizzle))


class _Function:
    def __init__(self, cupy, program, name):
        assert program.kernel.name == name
        self.cupy, self.program, self.ptr = cupy, program, id(self)

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        if shared_mem > self.cupy._shared_limit.get(self.ptr, 48 * 1024):
            raise Trap("more shared memory than the function opted in to")
        memory, known = GlobalMemory(), {tensor.data_ptr(): tensor for tensor in self.cupy.tensors}
        assert all(value.size == 1 for value in args)
        values = host_arguments(memory, [value.reshape(())[()] for value in args], lambda at: as_bytes(known[at]))
        self.cupy.launches.append((self.program.kernel.name, stream.ptr))
        self.program.launch(memory, values, *grid, *block, shared_mem)
