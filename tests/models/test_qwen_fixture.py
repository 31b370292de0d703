"""The whole model against what `transformers` computes for a tiny Qwen3.8-Flash-Next, when that data is there."""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

import ds4jax
from converters.files import File
from converters.gguf_header import read_header
from ds4jax.memory.pages import blank_cache
from ds4jax.runtime import programs, steps
from tests.kernel_cases import ON_GPU
from tests.models.running import batch_of, read_prompt
from tests.pallas_kernels.test_formats import independent
from tests.qwen_files import load_unoptimised, write_weights

FIXTURE = Path(__file__).parents[3] / "shared" / "fixtures" / "qwen-flash-next"
MODEL, DRAFT = FIXTURE / "qwen-flash-next-tiny-00001-of-00002.gguf", FIXTURE / "mtp-qwen-flash-next-tiny.gguf"
VISION = FIXTURE.with_name("qwen-vision") / "expected.npz"
CONTEXT, PAD = 324, 501
# Otherwise the weights are decoded first. Layers then share programs, and a CPU takes less than half the time.
AS_STORED = ON_GPU or "AS_STORED" in os.environ
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not FIXTURE.is_dir(), reason="the reference data is absent")]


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
    error, dtype = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1), engine.loaded.compute.dtype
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
    got = np.concatenate([logits for part in parts for logits in session.all_logits(part)])
    check(engine, got, expected["logits"])


def test_token_by_token(engine, expected):
    session = engine.session()
    check(engine, np.stack([session.decode(token) for token in expected["tokens"]]), expected["logits"])


@pytest.mark.skipif(not VISION.exists(), reason="the reference data is absent")
def test_a_prompt_with_images(engine):
    """One cut lies inside each image, and one in the block where the first ends."""
    expected = np.load(VISION)
    tokens, embeddings = expected["tokens"], np.full((len(expected["tokens"]), 256), np.nan)
    embeddings[tokens == PAD] = expected["embeddings"]
    got = read_prompt(engine, tokens, [98, 162, 251], expected["position_ids"].T, embeddings, 100)
    check(engine, got, expected["logits"])


@programs.program
def advance(layer, pool, cache, streams, batch):
    _, cache, streams, _ = steps.run_block(layer.module, pool, cache, streams, batch, pool.layer(0))
    return cache, layer.module.head(streams)


@pytest.mark.parametrize("part", [CONTEXT, 37, 1], ids=["whole", "chunks", "token by token"])
def test_draft_head(engine, expected, part):
    """Its position t takes the model's streams at t, padded with NaN, and the token at t + 1."""

    loaded, tokens, width, got = engine.loaded, expected["tokens"], 1 if part == 1 else CONTEXT, []
    streams = np.asarray(
        next(loaded.pipeline.prefill([*loaded.blank_caches(1)], [batch_of(tokens, 0, CONTEXT)], ()))[0]
    )
    cache = blank_cache(loaded.head.footprint(1, CONTEXT).state[0], loaded.device)
    for start in range(0, len(tokens) - 1, part):
        count = len(following := tokens[1 + start :][:part])
        own = np.pad(
            streams[:, start : start + count], [(0, 0), (0, width - count), (0, 0), (0, 0)], constant_values=np.nan
        )
        cache, logits = advance(loaded.head.layer, loaded.head.pool, cache, own, batch_of(following, start, width))
        got.append(np.asarray(logits)[0, :count])
    check(engine, np.concatenate(got)[expected["mtp_positions"]], expected["mtp_logits"])


def test_text_gives_the_reference_tokens(engine, expected):
    for sample in json.loads(str(expected["texts"]))["samples"]:
        assert engine.tokenizer.encode(sample["text"], special=True) == sample["tokens"]


def test_chat_gives_the_reference_prompt(engine, expected):
    chat = json.loads(str(expected["texts"]))["chat"]
    tools = [tool["function"] for tool in chat["tools"]]
    prompt = engine.chat.render(chat["messages"], tools=tools, thinking=True, effort="high")
    assert prompt == engine.tokenizer.encode(chat["prompt"], special=True)
