import contextlib

import jax
import pytest

from converters import open_model
from ds4jax.memory import forecast
from ds4jax.memory.forecast import Forecast, Rates, measure_rates
from ds4jax.models.base import Footprint
from tests.memory.test_plan import plan_for

RATES = Rates(memory=1e12, arithmetic=1e14, link=1e7, disk=1e6)


@pytest.fixture
def files(tiny_granite):
    with contextlib.closing(open_model(tiny_granite)) as opened:
        yield opened


def expected(files, **budgets):
    plan = plan_for(files, lambda _: Footprint((), 1, (), ()), context=512, prefill_chunk=512, **budgets)
    return Forecast(files, plan, RATES)


@pytest.mark.parametrize(("host_cache", "rate"), [("auto", RATES.link), (0, RATES.disk)])
def test_misses_cost_their_bytes_over_the_slowest_way_that_they_come(files, host_cache, rate):
    resident, streamed = (expected(files, expert_cache=size, host_cache=host_cache) for size in ("auto", 4))
    record = files.expert_layouts[0].record_bytes
    assert 1 / streamed.decode(0.5) == pytest.approx(1 / resident.decode(1) + 2 * record / rate)
    assert 512 / streamed.prefill() == pytest.approx(512 / resident.prefill() + 16 * record / rate)


def test_every_rate_can_be_measured(files, monkeypatch):
    monkeypatch.setattr(forecast, "SAMPLE_BYTES", 1 << 16)
    monkeypatch.setattr(forecast, "SIDE", 64)
    assert all(0 < rate < 1e16 for rate in measure_rates(files, jax.devices()[0]))
