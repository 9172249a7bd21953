"""Forecasting in a model that is split over ranks."""

import pytest
import torch

from tests.parallel.test_model import build
from trt_attn import ForecastConfig, fuse
from trt_attn.ops.accuracy import FP32_ERROR, relative_error

pytestmark = pytest.mark.slow


def error_of_a_forecast_step(group):
    model, inputs = build("flux1")
    calls = [inputs | {"timestep": torch.full((2,), time)} for time in (1, 0.875, 0.75, 0.5)]
    with torch.no_grad():
        expected = 2 * model(**calls[2]).sample - model(**calls[0]).sample
        fuse(model, group).enable_cache(ForecastConfig(2))
        outputs = [model(**call).sample for call in calls]
    return relative_error(outputs[-1], expected), model.step_cache.skipped


def test_every_rank_forecasts_the_whole_output(ranks):
    for error, skipped in ranks.run(2, error_of_a_forecast_step):
        assert error <= FP32_ERROR and skipped == 2
