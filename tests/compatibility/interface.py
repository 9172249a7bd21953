"""The public interface of whichever trt-attn is importable, as plain data."""

import inspect
from operator import attrgetter
from unittest import mock

import torch
import typer
from typer.testing import CliRunner

import trt_attn
import trt_attn.plugins.ort
import trt_attn.plugins.tensorrt
import trt_attn.polygraphy_run
from trt_attn import cli

_OTHERS = ("plugins.ort.library_path", "plugins.tensorrt.register", "polygraphy_run.runner")


def parameters(function):
    """In order, each as `KIND name` or `KIND name=default`."""
    return [
        f"{each.kind.name} {each.name}" + ("" if each.default is each.empty else f"={each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def call_for(line):
    """The arguments, by name, with which a command line calls the function of the same name."""
    name = line.split()[0]
    signature = inspect.signature(getattr(trt_attn, name))
    with mock.patch.object(trt_attn, name, side_effect=SystemExit) as function:
        result = CliRunner().invoke(cli.app, line)
    assert function.called, result.output
    bound = signature.bind(*function.call_args.args, **function.call_args.kwargs)
    bound.apply_defaults()
    return {key: str(value) for key, value in bound.arguments.items()}


def _command_lines(name, command):
    """The shortest line with all its arguments, and then a line for each flag with the arguments that it changes."""
    needed = [each.opts[0] for each in command.params if each.required]
    shortest = " ".join([name, *(f"{word} {word[1:]}" if word.startswith("-") else word for word in needed)])
    lines = {shortest: (usual := call_for(shortest))}
    for each in command.params:
        for flag in (flag for flag in (*each.opts, *each.secondary_opts) if flag.startswith("-")):
            words = flag if each.is_flag else f"{flag} 3 {flag} 5" if each.multiple else f"{flag} 3"
            line = f"{shortest} {words}"
            lines[line] = dict(sorted(call_for(line).items() - usual.items()))
    return lines


def describe_interface():
    names = [*trt_attn.__all__, *(f"parallel.{name}" for name in trt_attn.parallel.__all__), *_OTHERS]
    public = {name: attrgetter(name)(trt_attn) for name in names}
    main = typer.main.get_command(cli.app)
    schemas = (each for each in torch._C._jit_get_all_schemas() if each.name.startswith("trt_attn::"))
    return {
        "names": names,
        "functions": {name: parameters(each) for name, each in public.items() if inspect.isfunction(each)},
        "commands": {name: _command_lines(name, each) for name, each in main.commands.items()},
        "torch_ops": sorted(map(str, schemas)),
    }
