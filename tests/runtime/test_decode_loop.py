"""What the loop on the device needs of its own program, and of the host when that goes wrong."""

from concurrent.futures import Future

import jax
import pytest
from jax.extend.core import subjaxprs

from ds4jax.options import DraftOptions
from ds4jax.runtime.mailbox import Mailbox
from ds4jax.runtime.runner import ModelRunner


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


@pytest.mark.parametrize(("error", "text"), [(None, "no report of step 0"), (RuntimeError("lost"), "lost")])
def test_a_loop_that_ends_without_its_report_is_an_error_and_no_hang(error, text):
    mailbox, launch = Mailbox(64, jax.devices()[0], "reference"), Future()
    mailbox.line()
    launch.set_exception(error) if error else launch.set_result(None)
    with pytest.raises(RuntimeError, match=text):
        mailbox.read((), launch)
