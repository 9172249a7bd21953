"""What a command line asks of the Python function behind it."""

import inspect
from unittest import mock

from typer.testing import CliRunner

import trt_attn
from trt_attn import cli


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
