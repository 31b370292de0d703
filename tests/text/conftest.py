import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from converters.model import Vocabulary
from ds4jax.text import Tokenizer
from ds4jax.text.bpe import BYTE_OF_SYMBOL


def deepseek_vocabulary():
    """DeepSeek's markers and its ids for the bytes, with a few merges."""
    control = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"]
    merges = ["h e", "l l", "he ll", "hell o", "Ċ Ċ", ". ĊĊ", "Ġ a"]
    markers = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜", "<|tool_call|>"]
    user_defined = ["<é>", "<é>>", "<end>"]
    tokens = [*control, *BYTE_OF_SYMBOL, *(merge.replace(" ", "") for merge in merges), *markers, *user_defined]
    return Vocabulary(
        tokens=tokens,
        merges=merges,
        control=[tokens.index(token) for token in control + markers],
        user_defined=[tokens.index(token) for token in user_defined],
        bos=0,
        stops=[1, tokens.index("<end>")],
        chat_template=None,
    )


@pytest.fixture(scope="session")
def vocabulary():
    return deepseek_vocabulary()


@pytest.fixture(scope="session")
def tokenizer(vocabulary):
    return Tokenizer(vocabulary, "deepseek4")


@pytest.fixture(scope="session")
def reference():
    return json.loads((Path(__file__).parents[1] / "reference/granite.json").read_bytes())


@pytest.fixture(scope="session")
def granite_vocabulary(reference):
    """Made from the two tokenizer files alone, so that these tests do not download the weights."""
    data, config = (
        json.loads(Path(hf_hub_download(reference["model"], name, revision=reference["revision"])).read_bytes())
        for name in ("tokenizer.json", "tokenizer_config.json")
    )
    added = {token["content"]: token["id"] for token in data["added_tokens"]}
    ids = data["model"]["vocab"] | added
    return Vocabulary(
        tokens=sorted(ids, key=ids.get),
        merges=[" ".join(merge) for merge in data["model"]["merges"]],
        control=list(added.values()),
        user_defined=[],
        bos=ids[config["bos_token"]],
        stops=[ids[config["eos_token"]]],
        chat_template=config["chat_template"],
    )


@pytest.fixture(scope="session")
def granite(granite_vocabulary):
    return Tokenizer(granite_vocabulary, "granitemoe")
