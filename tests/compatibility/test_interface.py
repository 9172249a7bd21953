"""Programs and scripts that were written against release 0.1.0 keep working."""

from operator import attrgetter

import pytest
import torch

import trt_attn
from tests.compatibility.interface import call_for, parameters
from tests.compatibility.release import INTERFACE

# These defaults now say "choose for me". The old values are still accepted.
NEW_DEFAULTS = {"build": {"size": None, "batch": None, "text_tokens": None, "attention": "auto", "launcher": "auto"}}


@pytest.mark.parametrize("name", INTERFACE["names"])
def test_each_name_is_still_public(name):
    assert attrgetter(name)(trt_attn) is not None
    home, _, last = name.rpartition(".")
    if home in ("", "parallel"):
        assert last in (trt_attn.parallel if home else trt_attn).__all__


@pytest.mark.parametrize(("name", "released"), INTERFACE["functions"].items())
def test_each_function_accepts_the_same_calls(name, released):
    def by_name(texts):
        pairs = (text.split(" ", 1) for text in texts)
        return {rest.partition("=")[0]: (kind, rest.partition("=")[2]) for kind, rest in pairs}

    old, new = by_name(released), by_name(parameters(attrgetter(name)(trt_attn)))
    for position, (keyword, (kind, default)) in enumerate(old.items()):
        if kind == "KEYWORD_ONLY":
            assert new[keyword][0] in (kind, "POSITIONAL_OR_KEYWORD")
        else:
            assert (list(new)[position], new[keyword][0]) == (keyword, kind)
        allowed = [repr(value) for each, value in NEW_DEFAULTS.get(name, {}).items() if each == keyword]
        assert not default or new[keyword][1] in (default, *allowed), keyword
    assert all(new[keyword][1] for keyword in new.keys() - old.keys()), "A new parameter needs a default."


@pytest.mark.parametrize(("command", "lines"), INTERFACE["commands"].items())
def test_each_command_line_makes_the_same_call(command, lines):
    defaults = next(iter(lines.values()))
    for line, changes in lines.items():
        found = call_for(line)
        chosen = (
            NEW_DEFAULTS.get(command, {}) if changes is defaults else NEW_DEFAULTS.get(command, {}).keys() - changes
        )
        for keyword, value in (defaults | changes).items():
            allowed = [str(NEW_DEFAULTS[command][keyword])] if keyword in chosen else []
            assert found[keyword] in (value, *allowed), line


@pytest.mark.parametrize("text", [each for each in INTERFACE["torch_ops"] if "::_" not in each])
def test_each_op_keeps_its_schema(text):
    released = torch._C.parse_schema(text)
    assert trt_attn.flash_attention  # Importing it registers the ops.
    op = getattr(torch.ops.trt_attn, released.name.partition("::")[2])
    assert op.default._schema.is_backward_compatible_with(released)
