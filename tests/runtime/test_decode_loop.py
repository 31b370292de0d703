"""What the loop on the device needs of its own program, and of the host when that goes wrong."""

from concurrent.futures import Future

import jax
import pytest
from jax.extend.core import subjaxprs

from ds4jax.options import DraftOptions, SamplingParams
from ds4jax.runtime.mailbox import Mailbox
from ds4jax.runtime.runner import ModelRunner
from ds4jax.runtime.work import Decode, Start


class Traced(Exception):
    pass


def conditions(jaxpr):
    yield from (equation.params["cond_jaxpr"] for equation in jaxpr.eqns if equation.primitive.name == "while")
    for inner in subjaxprs(jaxpr):
        yield from conditions(inner)


def test_no_loop_has_an_empty_condition(tiny_engine, monkeypatch):
    """In a command buffer, such a loop starts before its inputs are ready, and takes a step too many."""

    def trace(function, example, *_):
        raise Traced(jax.make_jaxpr(function)(*example).jaxpr)

    monkeypatch.setattr(tiny_engine.loaded.pipeline.stages[0], "whole", True)
    monkeypatch.setattr("ds4jax.runtime.stage.Replay", trace)
    with pytest.raises(Traced) as caught:
        ModelRunner(tiny_engine.loaded, 3, DraftOptions(2)).warm_up([], decode=True)
    found = list(conditions(caught.value.args[0]))
    assert found and all(condition.eqns for condition in found)


def test_after_any_compile_the_loop_takes_one_step_and_then_runs_on(tiny_engine, monkeypatch):
    """XLA has then dropped the command buffer, and would launch every kernel of a whole answer from the host."""
    monkeypatch.setattr(tiny_engine.loaded.pipeline.stages[0], "whole", True)
    runner = ModelRunner(tiny_engine.loaded)

    def answer():
        runner.execute(Start(0, [5], [], 6, SamplingParams(temperature=0)))
        reports = [runner.execute(Decode([0])) for _ in range(6)]
        return [report.running for report in reports], [report.steps[0].tokens.item() for report in reports]

    _, tokens = answer()
    assert answer() == ([True] * 5 + [False], tokens)
    jax.jit(lambda x: x + 1)(1)
    assert answer() == ([False] + [True] * 4 + [False], tokens)


@pytest.mark.parametrize(("error", "text"), [(None, "no report of step 0"), (RuntimeError("lost"), "lost")])
def test_a_loop_that_ends_without_its_report_is_an_error_and_no_hang(error, text):
    mailbox, launch = Mailbox(64, jax.devices()[0], "reference"), Future()
    mailbox.line()
    launch.set_exception(error) if error else launch.set_result(None)
    with pytest.raises(RuntimeError, match=text):
        mailbox.read((), launch)
