"""What commit e25e725, the first release, answered and stored. Run from a checkout of it, with this folder and
`tests/{compiling,serving}.py` copied in, this writes `released.json` and `released.tar.xz`:

python -m tests.public.released
"""

import contextlib
import dataclasses
import json
import tarfile
import tempfile
from pathlib import Path

import ds4jax
from benchmarks.synthetic import SHAPES, write_draft
from tests.model_files import in_float32, write_deepseek, write_granite
from tests.qwen_files import qwen_draft_weights, write_qwen, write_weights
from tests.serving import Server

ANSWERS, FILES = (Path(__file__).with_name(f"released.{kind}") for kind in ("json", "tar.xz"))
MODELS = ("granite", "deepseek", "qwen")
DEEPSEEK = {"layers": 3, "hash_layers": 1, "window": 16, "head_dim": 128, "experts": 7, "expert_dim": 256}
LOADING = {"context": 320, "prefill_chunk": 32, "dtype": "float32", "device": "cpu"}
SERVING = "--ctx", 320, "--prefill-chunk", 32

PROMPT, TOKENS = "12 drummers, 12 pipers, 12 lords and 12 more; so ab ab ab 12 drummers, 12", 40
OLD_DEFAULTS = {"qwen": {"top_k": 0, "top_p": 1, "min_p": 0.05}}  # where a model now has others
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "plain": {"seed": 1},
    "ranked": {"seed": 2, "temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0},
    "penalised": {"seed": 2**63, "repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2},
}
SCHEMA = {"type": "array", "items": {"enum": ["ab ab", 12, [True]]}, "minItems": 50}
WITH_SCHEMA = {"seed": 3, "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}
REQUESTS = SAMPLINGS | {"schema": WITH_SCHEMA}
QUESTION = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 24} | WITH_SCHEMA


def write_model(name, folder):
    """Returns its path, and that of its draft head if it has one."""
    if name == "granite":
        return write_granite(folder / name), None
    if name == "qwen":
        return write_qwen(folder)[0], write_weights(folder / "qwen-head.gguf", qwen_draft_weights())
    write_draft(head := folder / "head.gguf", dataclasses.replace(SHAPES["tiny"], **DEEPSEEK), seed=2, threads=2)
    return in_float32(write_deepseek(folder / "quantised.gguf", **DEEPSEEK), folder / "deepseek.gguf"), head


def write_narrow(folder):
    return write_granite(folder / "narrow", hidden_size=32, intermediate_size=32)


def generate(engine, sampling, **options):
    list(answer := engine.generate(PROMPT, raw=True, max_tokens=TOKENS, **options | SAMPLINGS[sampling]))
    return answer


def post(server, path, body):
    with server.ask(path, body) as response:
        reply = json.load(response)
        assert response.status == 200, reply
        return reply


def complete(server, request, **fields):
    return post(server, "/v1/completions", {"prompt": PROMPT, "max_tokens": TOKENS} | REQUESTS[request] | fields)


def next_turn(server, answer):
    messages = [*QUESTION["messages"], {"role": "assistant", "content": answer}, {"role": "user", "content": "Go on"}]
    return post(server, "/v1/chat/completions", QUESTION | {"messages": messages})


def _record(name, folder, stored):
    model, _ = write_model(name, folder)
    engine = ds4jax.load(model, **LOADING)
    session = engine.session()
    session.prefill(engine.prompt_tokens(PROMPT, raw=True))
    session.save(stored / f"{name}.session")
    record = {"tokens": {sampling: generate(engine, sampling).tokens for sampling in SAMPLINGS}}
    record["logits"] = session.decode(5).tolist()[:16]
    with contextlib.closing(Server(model, folder, *SERVING, "--parallel", 1)) as server:
        server.wait()
        replies = {request: complete(server, request, logprobs=2)["choices"][0] for request in REQUESTS}
    record["texts"] = {request: reply["text"] for request, reply in replies.items()}
    record["logprobs"] = replies["plain"]["logprobs"]
    return record


def _record_chat(folder, stored):
    """Keeps the files as they are after the first turn."""
    flags = "--kv-disk-dir", stored / "prefixes", "--ssd-streaming", "--expert-profile", stored / "profile.json"
    with contextlib.closing(Server(folder / "granite", folder, *SERVING, *flags)) as server:
        server.wait()
        first = post(server, "/v1/chat/completions", QUESTION)["choices"][0]["message"]["content"]
        assert server.interrupt() == 0
    with tarfile.open(FILES, "w:xz") as archive:
        archive.add(stored, "stored")
    with contextlib.closing(Server(folder / "granite", folder, *SERVING, *flags)) as server:
        server.wait()
        second = next_turn(server, first)
    return {"first": first, "second": second["choices"][0]["message"]["content"], "usage": second["usage"]}


def main():
    with tempfile.TemporaryDirectory() as name:
        (stored := (folder := Path(name)) / "stored").mkdir()
        record = {model: _record(model, folder, stored) for model in MODELS}
        ds4jax.convert(write_narrow(folder), stored / "checkpoint")
        record["narrow"] = generate(ds4jax.load(stored / "checkpoint", **LOADING), "plain").tokens
        record["chat"] = _record_chat(folder, stored)
    ANSWERS.write_text(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
