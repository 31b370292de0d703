"""Opening the GGUF that holds a draft head, as a model of one layer."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from converters.architectures import NAME_MAPS, deepseek4, qwen4exp
from converters.architectures.expected import Stored
from converters.errors import Ds4jaxError
from converters.gguf_model import present_tensors
from converters.model import ModelFiles
from converters.source import SourceModel


def _qwen_tensors(config: Mapping[str, Any], found: Stored, layers: int) -> Stored:
    """By the names that the head's model has. Older files call its mixer as a main model does."""
    block, stored = f"blk.{layers}.", {}
    if not any(name.startswith("blk.0.") for name in found):
        stored = {name: tensor for name, tensor in found.items() if name.startswith("output_hc_")}
    for name, tensor in found.items():
        if name.startswith(f"{block}nextn."):
            stored[name.removeprefix(f"{block}nextn.").replace("hc_head", "output_hc")] = tensor
        elif name.startswith(block):
            stored[name.replace(block, "blk.0.")] = tensor
    return qwen4exp.unstacked(config, stored)


def open_draft(source: str | os.PathLike[str], main: ModelFiles) -> ModelFiles:
    """Checks the tensors against `main`'s dimensions. The file's own keys, and its other tensors, are not used."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise Ds4jaxError(f"the draft file must be a path, not {source!r}")
    path, kind, layers = Path(os.path.expanduser(source)), main.architecture, main.config["block_count"]
    if kind not in ("deepseek4", "qwen4exp"):
        raise Ds4jaxError(f"{path}: a draft head needs a deepseek4 or qwen4exp model, and this one is {kind}")
    config = qwen4exp.draft_config(main.config) if kind == "qwen4exp" else deepseek4.draft_config(main.config)
    spellings = {
        name: qwen4exp.draft_name(name, layers) if kind == "qwen4exp" else deepseek4.draft_name(name)
        for name, _, _ in NAME_MAPS[kind].expected_tensors(config, ())
    }
    with ExitStack() as stack:
        found = present_tensors(path, stack)
        if kind == "qwen4exp":
            stored = _qwen_tensors(config, found, layers)
        else:
            stored = {name: found[spelt] for name, spelt in spellings.items() if spelt in found}
        if missing := next((spelt for name, spelt in spellings.items() if name not in stored), None):
            missing = missing if missing.endswith(".bias") else f"{missing}.weight"
            raise Ds4jaxError(f"{path}: not a whole MTP draft head for this model: tensor {missing!r} is missing")
        return SourceModel(path, kind, config, stored, lambda size: main.vocabulary, stack)
