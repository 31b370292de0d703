"""Assertions that the converter's tests share."""

import contextlib
import json

import numpy as np
import pytest

from converters import Ds4jaxError, open_model
from pallas_kernels.quant import decode


@contextlib.contextmanager
def refused(pattern):
    with pytest.raises(Ds4jaxError, match=pattern) as caught:
        yield
    assert "\n" not in str(caught.value)


def record(model, layer, expert):
    out = np.full(model.expert_layouts[layer].record_words, -1, np.int32)
    model.read_expert(layer, expert, out)
    return out


def values(model, name):
    info = model.tensors[name]
    return np.asarray(decode(model.read(name), info.format, info.shape[-1])).reshape(info.shape)


def expert_values(model, layer, expert):
    words = record(model, layer, expert)
    return [
        np.asarray(decode(words[part.offset_words : part.end_words].reshape(part.rows, -1), part.format, part.columns))
        for part in model.expert_layouts[layer].parts
    ]


def assert_same_weights(first, second):
    assert (first.tensors, first.expert_layouts) == (second.tensors, second.expert_layouts)
    for name in first.tensors:
        assert np.array_equal(first.read(name), second.read(name)), name
    for layer, expert in np.ndindex(first.config["block_count"], first.config["expert_count"]):
        assert np.array_equal(record(first, layer, expert), record(second, layer, expert)), (layer, expert)


def assert_same_model(first_path, second_path):
    with contextlib.closing(open_model(first_path)) as first, contextlib.closing(open_model(second_path)) as second:
        assert (first.architecture, first.config) == (second.architecture, second.config)
        assert first.vocabulary == second.vocabulary
        assert_same_weights(first, second)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
