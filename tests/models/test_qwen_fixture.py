"""The whole model against what `transformers` computes for a tiny Qwen3.8-Flash-Next, when that data is there."""

import contextlib
import json
import os
from pathlib import Path

import jax
import numpy as np
import pytest

import ds4jax
from converters.files import File
from converters.gguf_header import read_header
from tests.kernel_cases import ON_GPU
from tests.pallas_kernels.test_formats import independent
from tests.qwen_files import load_unoptimised, write_weights

FIXTURE = Path(__file__).parents[3] / "shared" / "fixtures" / "qwen-flash-next"
MODEL, DRAFT = FIXTURE / "qwen-flash-next-tiny-00001-of-00002.gguf", FIXTURE / "mtp-qwen-flash-next-tiny.gguf"
CONTEXT = 320
# Otherwise the weights are decoded first. Layers then share programs, and a CPU takes less than half the time.
AS_STORED = ON_GPU or "AS_STORED" in os.environ
pytestmark = pytest.mark.skipif(not FIXTURE.is_dir(), reason="the reference data is absent")


def in_float32(path, *sources):
    with contextlib.ExitStack() as stack:
        headers, weights = [read_header(stack.enter_context(File(source))) for source in sources], {}
        for t in (t for header in headers for t in header.tensors):
            raw = np.frombuffer(t.file.read(t.offset_bytes, t.end_bytes - t.offset_bytes), np.uint8)
            weights[t.name.removesuffix(".weight")] = independent(t.type, raw.reshape(-1, t.row_bytes)).reshape(t.shape)
    keys = {key: value for key, value in headers[0].metadata.items() if not key.startswith("split.")}
    keys["qwen4exp.ple.layer_multipliers"] = list(np.uint64(keys.get("qwen4exp.ple.layer_multipliers", [0])))
    return write_weights(path, weights, keys)


@pytest.fixture(scope="module", params=("float32", "auto") if ON_GPU else ("float32",))
def engine(request, tmp_path_factory):
    """A GPU's default is bfloat16, and runs its kernels."""
    model, draft, folder = MODEL, DRAFT, tmp_path_factory.mktemp("decoded")
    if not AS_STORED:
        model = in_float32(folder / "model.gguf", *sorted(FIXTURE.glob("qwen*.gguf")))
        draft = in_float32(folder / "draft.gguf", DRAFT)
    engine = (load_unoptimised if request.param == "float32" else ds4jax.load)(model, mtp=draft, context=CONTEXT)
    assert ("Pallas" in str(engine)) == (request.param == "auto")
    return engine


@pytest.fixture(scope="module")
def expected():
    return np.load(FIXTURE / "expected.npz")


def check(engine, got, want):
    error, dtype = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1), engine._compute.dtype
    figures = np.abs(got - want).max(), np.median(error), np.quantile(error, 0.9), error.max()
    print(dtype, "largest difference {:.2g}; median {:.2g}, 90% {:.2g}, worst {:.2g}".format(*figures))
    if dtype == "float32":
        assert figures[0] <= 1e-3
    else:
        assert figures[1] <= 0.055 and figures[2] <= 0.13 and figures[3] <= 0.7


def test_one_prefill(engine, expected):
    check(engine, engine.logits(expected["tokens"]), expected["logits"])


def test_chunks(engine, expected, monkeypatch):
    """Cuts fall inside blocks, and on both sides of the tokens that end an n-gram."""
    monkeypatch.setattr("ds4jax.runtime.chunks.CHUNK_SIZES", ())  # each size would take 20 s to compile
    session, parts = engine.session(), np.split(expected["tokens"], [21, 127, 201])
    got = np.concatenate([logits for part in parts for logits in session._all_logits(part)])
    check(engine, got, expected["logits"])


def test_token_by_token(engine, expected):
    session = engine.session()
    check(engine, np.stack([session.decode(token) for token in expected["tokens"]]), expected["logits"])


@pytest.fixture(scope="module")
def follow(engine, expected):
    """Shows a draft head the model's streams at some positions, padded with NaN to a width."""
    ((hidden, _),) = engine.session()._chunks(expected["tokens"])

    def follow(head, state, rows, width):
        streams, padding = np.asarray(hidden)[0, rows], (0, width - len(rows))
        streams = np.pad(streams, [padding, (0, 0), (0, 0)], constant_values=np.nan)
        tokens = np.pad(expected["tokens"][1:][rows], padding).astype(np.int32)
        return head.advance(*state, *jax.device_put((streams[None], tokens[None], np.int32([len(rows)])), head.device))

    return follow


@pytest.mark.parametrize("way", ["whole", "chunks"])
def test_draft_head(engine, expected, follow, way):
    """A step gives the logits of its last position alone, so a CPU tries only a few."""
    head, got, taken = engine._draft_head, [], slice(None, None, 1 if ON_GPU else 11)
    for end in expected["mtp_positions"][taken] + 1:
        if way == "whole" or not got:
            state, start = head.start(), 0
        state, start = follow(head, state, range(start, end), CONTEXT), end
        got.append(head.logits(state[0].streams))
    check(engine, np.stack(got), expected["mtp_logits"][taken])


def test_draft_head_token_by_token(engine, expected, follow):
    head, got = engine._draft_head, []
    state = head.start()
    for position in range(len(expected["tokens"]) - 1):
        state = follow(head, state, [position], 1)
        got += [head.logits(state[0].streams)] if position in expected["mtp_positions"] else []
    check(engine, np.stack(got), expected["mtp_logits"])


def test_text_gives_the_reference_tokens(engine, expected):
    for sample in json.loads(str(expected["texts"]))["samples"]:
        assert engine.tokenizer.encode(sample["text"], special=True) == sample["tokens"]


def test_chat_gives_the_reference_prompt(engine, expected):
    chat = json.loads(str(expected["texts"]))["chat"]
    tools = [tool["function"] for tool in chat["tools"]]
    prompt = engine._chat.render(chat["messages"], tools=tools, thinking=True, effort="high")
    assert prompt == engine.tokenizer.encode(chat["prompt"], special=True)
