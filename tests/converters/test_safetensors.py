import json
import os

import numpy as np
import pytest

from converters import Ds4jaxError, open_model
from converters.architectures.expected import EXPERT_PARTS
from tests.converters.checks import assert_same_model, edit_json, expert_values, refused, values
from tests.model_files import GRANITE_CONFIG, GRANITE_TEMPLATE, granite_weights, write_granite

safetensors = pytest.importorskip("safetensors.numpy")


def test_weights_come_out_under_gguf_names_and_in_gguf_order(granite):
    model, weights = open_model(granite), granite_weights(GRANITE_CONFIG, seed=1)

    def theirs(name):
        return weights[f"model.layers.1.{name}.weight"].astype(np.float32)

    assert "output" not in model.tensors
    assert (model.config["rope.dimension_count"], model.config["expert_feed_forward_length"]) == (64, 256)
    np.testing.assert_array_equal(values(model, "blk.1.attn_v"), theirs("self_attn.v_proj"))
    np.testing.assert_array_equal(values(model, "blk.1.ffn_norm"), theirs("post_attention_layernorm"))
    for name in "qk":
        heads = values(model, f"blk.1.attn_{name}").reshape(-1, 64, 256)
        halves = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1)
        np.testing.assert_array_equal(halves.reshape(-1, 256), theirs(f"self_attn.{name}_proj"))
    np.testing.assert_array_equal(model.read("blk.1.attn_q", range(5, 70)), model.read("blk.1.attn_q")[5:70])
    gate, up, down = expert_values(model, 1, 7)
    np.testing.assert_array_equal(np.concatenate([gate, up]), theirs("block_sparse_moe.input_linear")[7])
    np.testing.assert_array_equal(down, theirs("block_sparse_moe.output_linear")[7])


def test_granite_in_gguf_reads_like_its_safetensors(granite, tmp_path):
    gguf = pytest.importorskip("gguf")
    model, writer = open_model(granite), gguf.GGUFWriter(tmp_path / "granite.gguf", "granitemoe")
    words = model.vocabulary
    for key in model.config.keys() - {"expert_feed_forward_length", "rope.scaling.type", "vocab_size"}:
        writer.add_key_value(f"granitemoe.{key}", model.config[key], gguf.GGUFValueType.get_type(model.config[key]))
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(words.tokens)
    writer.add_token_types([3 if token in words.control else 1 for token in range(len(words.tokens))])
    writer.add_token_merges(words.merges)
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)
    writer.add_chat_template(words.chat_template)
    for name in model.tensors:
        writer.add_tensor(f"{name}.weight", values(model, name))
    for layer in range(2):
        experts = np.array([expert_values(model, layer, expert) for expert in range(8)])
        for index, part in enumerate(EXPERT_PARTS):
            writer.add_tensor(f"blk.{layer}.{part}.weight", experts[:, index].copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    other = open_model(tmp_path / "granite.gguf")

    assert (other.config, other.vocabulary) == (pytest.approx(model.config), words)
    np.testing.assert_array_equal(values(other, "blk.0.attn_q"), values(model, "blk.0.attn_q"))
    np.testing.assert_array_equal(expert_values(other, 1, 3), expert_values(model, 1, 3))


def test_an_untied_output_is_loaded(tmp_path):
    assert open_model(write_granite(tmp_path, tie_word_embeddings=False)).tensors["output"].shape == (323, 256)


def test_shards_open_by_folder_or_file_and_a_missing_one_is_named(granite, tmp_path):
    sharded = write_granite(tmp_path / "sharded", shards=3)
    shard = sharded / "model-00002-of-00003.safetensors"
    assert_same_model(sharded, granite)
    assert_same_model(shard, granite / "model.safetensors")
    shard.unlink()
    with refused(f"{shard.name}: no such file"):
        open_model(sharded)


def test_the_vocabulary_has_every_stop_and_the_template(granite):
    (granite / "generation_config.json").write_text('{"eos_token_id": [322, 0]}')
    words = open_model(granite).vocabulary
    assert (len(words.tokens), words.control, words.bos, words.stops) == (323, [0, 320, 321, 322], 0, [0, 322])
    assert (words.merges[0], words.chat_template) == ("Ġ e", GRANITE_TEMPLATE)

    edit_json(granite / "tokenizer_config.json", chat_template=[{"name": "default", "template": "listed"}])
    assert open_model(granite).vocabulary.chat_template == "listed"
    (granite / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfown\r\nfile")
    assert open_model(granite).vocabulary.chat_template == "own\nfile"


def test_spare_embedding_rows_get_hidden_tokens(granite, tmp_path):
    padded = write_granite(tmp_path / "padded", vocab_size=330)
    (padded / "tokenizer.json").write_bytes((granite / "tokenizer.json").read_bytes())
    words = open_model(padded).vocabulary
    assert (len(set(words.tokens)), words.control) == (330, [0, *range(320, 330)])


def test_rope_settings_are_read_in_the_newer_spelling(granite):
    settings = {key: value for key, value in GRANITE_CONFIG.items() if not key.startswith("rope")}
    settings["rope_parameters"] = {"rope_type": "default", "rope_theta": 5000}
    (granite / "config.json").write_text(json.dumps(settings))
    assert open_model(granite).config["rope.freq_base"] == 5000.0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_from_a_windows_editor_reads_the_same(granite, tmp_path, encoding):
    edited = write_granite(tmp_path / "edited", shards=2)
    for path in edited.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert_same_model(edited, granite)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "llama"}, "architecture 'llama' is not supported"),
        ({"model_type": "deepseek_v4"}, "FP8 and FP4 safetensors are not supported; use a GGUF"),
        ({"num_hidden_layers": 3}, "'model.layers.2.input_layernorm.weight' is missing"),
        ({"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ({"intermediate_size": 128}, r"input_linear.weight' has shape \[8, 512, 256\]"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"logits_scaling": None}, "logits_scaling is missing"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling is"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"eos_token_id": 323}, "eos_token_id is 323"),
    ],
)
def test_wrong_settings_get_one_line_with_the_cause(granite, changes, message):
    edit_json(granite / "config.json", **changes)
    with refused(message):
        open_model(granite)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "version 1, a pointer to a large file", "not a safetensors file"),
        ("model.safetensors", "", "cut short"),
        ("config.json", "{", "not valid JSON"),
        ("config.json", "[]", "not a JSON object"),
        ("tokenizer.json", '{"model": {"vocab": []}}', "not a byte-level BPE tokenizer"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "key weight_map"),
    ],
)
def test_a_damaged_file_is_named(granite, name, content, message):
    (granite / name).write_text(content)
    with refused(f"{name}: .*{message}"):
        open_model(granite)


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [("model.norm.weight", np.float64, "unsupported type 'F64'"), ("lm_head.bias", np.float32, "biases")],
)
def test_a_tensor_that_cannot_be_used_is_refused(granite, name, dtype, message):
    weights = granite_weights(GRANITE_CONFIG, seed=1) | {name: np.ones(256, dtype)}
    safetensors.save_file(weights, granite / "model.safetensors")
    with refused(message):
        open_model(granite)


def test_weights_cut_short_are_refused(granite):
    path = granite / "model.safetensors"
    os.truncate(path, path.stat().st_size - 1)
    with refused("model.safetensors: the file is cut short"):
        open_model(granite)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_fuzzed_file_opens_or_is_refused_in_one_line(granite, name):
    rng, start, messages = np.random.default_rng(0), np.fromfile(granite / name, np.uint8, 2000), []
    for _ in range(200):
        fuzzed = start.copy()
        fuzzed[rng.integers(len(start))] = rng.choice(list(b'019-.e"x \xff'))
        with (granite / name).open("r+b") as file:
            file.write(fuzzed)
        try:
            open_model(granite).close()
        except Ds4jaxError as error:
            messages.append(str(error))
    assert 0 < len(messages) < 200
    assert not any("\n" in message for message in messages)
