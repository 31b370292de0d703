"""An argument of the wrong kind is refused by name, and a path may begin with `~`."""

import inspect
import shutil

import numpy as np
import pytest

import ds4jax
from converters.arguments import file_path
from tests.converters.checks import refused
from tests.qwen_files import qwen_draft_weights, write_qwen, write_weights
from tests.reliability.subjects import quick_convert


def options_of(function):
    return [p.name for p in inspect.signature(function).parameters.values() if p.kind is p.KEYWORD_ONLY]


@pytest.mark.parametrize("name", options_of(ds4jax.load))
def test_load_checks_every_option_before_it_opens_the_model(name):
    with refused(f"{name} must be"):
        ds4jax.load("./absent", **{name: object()})


@pytest.mark.parametrize("name", options_of(ds4jax.Engine.generate))
def test_generate_checks_every_option(tiny_engine, name):
    with refused(f"{name} must be"):
        tiny_engine.generate("Hi", **{name: object()})


@pytest.mark.parametrize("name", options_of(ds4jax.convert))
def test_convert_checks_every_option(tiny_granite, tmp_path, name):
    with refused(name.removesuffix("ze")):
        ds4jax.convert(tiny_granite, tmp_path / "out", **{name: object()})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("value", ["false", "", None, 2, 0.0, np.zeros(2, bool)], ids=repr)
def test_a_switch_is_true_or_false(tiny_engine, value):
    calls = dict.fromkeys(["streaming", "prefetch", "check"], lambda **given: ds4jax.load("./absent", **given))
    calls |= dict.fromkeys(["thinking", "raw"], lambda **given: tiny_engine.prompt_tokens("Hi", **given))
    calls["link_experts"] = lambda **given: ds4jax.convert("./absent", "./out", **given)
    for name, call in calls.items():
        with refused(f"{name} must be True or False"):
            call(**{name: value})


@pytest.mark.parametrize("value", [1, np.True_])
def test_what_plainly_means_true_is_true(tiny_engine, value):
    assert tiny_engine.prompt_tokens("Hi", raw=value) == tiny_engine.tokenizer.encode("Hi")


@pytest.mark.parametrize("value", [None, 5, b"model", "", "a\0b", "\ud800"], ids=ascii)
def test_a_path_is_a_path(tiny_engine, tiny_granite, tmp_path, value):
    converts = lambda x: ds4jax.convert(x, tmp_path / "out"), lambda x: ds4jax.convert(tiny_granite, x)
    saves = tiny_engine.session().save, tiny_engine.save_expert_profile
    for call in (ds4jax.load, tiny_engine.restore, *converts, *saves):
        with refused("must be a path"):
            call(value)
    assert not any(tmp_path.iterdir())


def test_an_unknown_option_is_named_beside_the_known(tiny_engine):
    with refused("load has no option 'ctx'; it takes model, progress, context"):
        ds4jax.load("./absent", ctx=5)
    with refused("convert has no option 'quantise'.*quantize"):
        ds4jax.convert("./absent", "./out", quantise="q8_0")
    for call in (tiny_engine.generate, tiny_engine.prompt_tokens):
        with refused("has no option 'think'; it takes prompt, system, thinking"):
            call("Hi", think=False)


def test_bytes_are_not_text(tiny_engine):
    with refused("the prompt must be text"):
        tiny_engine.generate(b"")
    with refused("stop must be text"):
        tiny_engine.generate("Hi", stop=b"")


def test_every_path_expands(home):
    model, table = write_qwen(home)
    shutil.move(table, home / "rows.gguf")
    write_weights(home / "head.gguf", qwen_draft_weights())
    quick_convert(f"~/{model.name}", "~/out", ple_gguf="~/rows.gguf", link_experts=True)
    paths = {"ple_gguf": "~/rows.gguf", "mtp": "~/head.gguf", "expert_profile": "~/uses.json"}
    engine = ds4jax.load("~/out", context=32, streaming=True, **paths)
    engine.save_expert_profile("~/uses.json")
    engine.session().save("~/talk")
    assert engine.restore("~/talk").position == 0
    assert {"out", "uses.json", "talk"} <= {path.name for path in home.iterdir()}


def test_a_folder_that_is_really_named_so_stays_itself(home):
    assert file_path("path", file_path("path", "./~/kv")) == home.parent / "work/~/kv"


def test_a_chat_template_from_a_file(tiny_granite, tmp_path):
    (path := tmp_path / "own.jinja").write_text("Q: {{ messages[0].content }}\r\nA:", "utf-16")
    engine = ds4jax.load(tiny_granite, chat_template=path, context=32)
    assert engine.tokenizer.decode(engine.prompt_tokens("Hi")) == "Q: Hi\nA:"
    path.write_text("\n")
    with refused("template is empty"):
        ds4jax.load(tiny_granite, chat_template=path)
