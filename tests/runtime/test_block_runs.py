"""Calls of blocks are gathered into runs, which end where the code around the blocks uses a result."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trt_attn import TrtAttnError
from trt_attn.exporter.component.runs import Blocks
from trt_attn.families.block_runs import BlockRuns, resolved, result_names
from trt_attn.runtime.graphs import _model_output
from trt_attn.skipping.forecast import _History


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain = gain

    def forward(self, x, text, time):
        return x * self.gain + text + time, text - x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, range(2, 7)))

    def forward(self, x, time, hinted=(), kept=()):
        text, states = -x, []
        for index, block in enumerate(self.blocks):
            x, text = block(x, text, time=time)
            x = x + 1 if index in hinted else x
            states += [text] if index in kept else []
        return x, states


def gathered(select=lambda results: results, **options):
    model, runs = Model(), []
    stubbed = copy.deepcopy(model)

    def execute(run):
        runs.append(run)
        return select(Blocks(model, run.blocks)(**run.arguments))

    returns = {f"blocks.{index}": result_names(f"blocks.{index}", (torch.empty(0),) * 2) for index in range(5)}
    with BlockRuns(stubbed, returns, execute).calling():
        return resolved(stubbed(torch.arange(3.0), torch.ones(1), **options)), runs


@given(st.sets(st.integers(0, 3)), st.sets(st.integers(0, 4)))
def test_only_work_between_blocks_ends_a_run(hinted, kept):
    result, runs = gathered(hinted=hinted, kept=kept)
    torch.testing.assert_close(result, Model()(torch.arange(3.0), torch.ones(1), hinted, kept), rtol=0, atol=0)
    assert [run.blocks[-1] for run in runs] == [f"blocks.{index}" for index in (*sorted(hinted), 4)]
    assert all(sum(isinstance(x, torch.Tensor) for x in run.arguments.values()) == 3 for run in runs)


def test_a_named_result_is_forecast_like_a_tuple():
    history, latents = _History(), torch.ones(1)
    for time in (3.0, 2.0):
        history.advance(torch.tensor([time]), latents)
        history.record(_model_output({"sample": torch.tensor([time])}), order=1)
    history.advance(torch.tensor([1.0]), latents)
    assert history.forecast().sample == history.forecast()[0] == 1


def test_a_result_that_the_graph_does_not_return_is_refused():
    with pytest.raises(TrtAttnError, match=r"uses the result of blocks.1\[1\], which no example"):
        gathered(lambda results: {name: x for name, x in results.items() if "blocks.4" in name}, kept=[1])
