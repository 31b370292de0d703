import dataclasses
import io
import re
import sys

import jax
import numpy as np
import pytest

import ds4jax
from ds4jax.options import SamplingParams
from ds4jax.scheduler.scheduler import Scheduler
from ds4jax.text import chat_format
from tests.kernel_cases import ON_GPU
from tests.model_files import rewrite_gguf, write_deepseek


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--temp 0", {"temperature": 0}),
        ("--temp 0 --raw-prompt", {"temperature": 0, "raw": True}),
        ("--temp 0 -sys Shh --repetition-penalty 9", {"temperature": 0, "system": "Shh", "repetition_penalty": 9}),
        ("--temp 4 --seed 3 --top-k 9 --top-p 0.8", {"temperature": 4, "seed": 3, "top_k": 9, "top_p": 0.8}),
    ],
)
def test_run_prints_the_answer_alone(command, loads, tiny_engine, flags, options):
    result = command("run", "-p", "Hello", "-n", 8, *flags.split())
    assert (result.status, result.out) == (0, "".join(tiny_engine.generate("Hello", max_tokens=8, **options)) + "\n")
    assert "answer: 8 tokens" in result.err and "cut off at the limit" in result.err


@pytest.mark.parametrize("chats", [False, True])
def test_qwens_own_sampling_and_efforts_reach_the_scheduler(command, loads, tiny_engine, monkeypatch, chats):
    def ask(flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"Hi\n"))))
        assert command("run", "-n", 1, *flags.split(), *([] if chats else ["-p", "Hi"])).status == 0
        return tiny_engine.tokenizer.decode(asked[-1].prompt), asked[-1].sampling

    asked, real, words = [], Scheduler.sequence, tiny_engine.loaded.files.vocabulary
    words = dataclasses.replace(words, chat_template="{{ reasoning_effort if enable_thinking else 'off' }}")
    monkeypatch.setattr(tiny_engine, "chat", chat_format(tiny_engine.tokenizer, words, "qwen4exp"))
    monkeypatch.setattr(tiny_engine.chat, "end_of_reasoning", words.tokens[-1])  # Granite has no </think>
    monkeypatch.setattr(Scheduler, "sequence", lambda self, *rest: asked.append(rest[0]) or real(self, *rest))
    assert ask("") == ("xhigh", SamplingParams(1, 20, 0.95, 0))
    assert ask("--effort low --top-k 0") == ("low", SamplingParams(1, 0, 0.95, 0))
    assert ask("--nothink") == ("off", SamplingParams(0.7, 20, 0.8, 0, presence_penalty=1.5))


def test_run_reads_a_prompt_from_a_file_or_standard_input(command, loads, text_file, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text_file.read_bytes())))
    sources = ("-p", text_file.read_text()), ("--prompt-file", text_file), ("--prompt-file", "-")
    results = [command("run", *source, "-n", 1, "--temp", 0) for source in sources]
    assert {(result.status, result.out) for result in results} == {(0, results[0].out)}


def test_run_speculates_and_reports_its_drafts(command, loads):
    words = "run", "-p", "Hello", "-n", 40, "--temp", 0, "--frequency-penalty", -3
    plain, drafted = command(*words), command(*words, "--spec", 4, "--spec-min-p", 0, "--mtp", "head.gguf")
    assert (drafted.status, drafted.out, loads[1]["mtp"]) == (0, plain.out, "head.gguf")
    assert "drafts:" in drafted.err and "drafts:" not in plain.err


def test_the_chat_drafts_and_reuses_its_earlier_turns(command, loads, monkeypatch):
    def chat(*flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"Hello\nMore\n"))))
        return command("run", "-n", 30, "--temp", 0, "--frequency-penalty", -3, *flags)

    plain, drafted = chat(), chat("--spec", 4, "--spec-min-p", 0)
    assert (drafted.status, drafted.out) == (0, plain.out) and "drafts:" not in plain.err
    turns = re.findall(r"prompt: \d+ tokens, (\d+) cached.*drafts: (\d+) of \d+ accepted", drafted.err)
    (first_cached, first_accepted), (second_cached, _) = np.array(turns, int)
    assert first_cached == 0 and first_accepted > 0 and second_cached > 30


def test_loading_flags_reach_load(command, loads):
    flags = "-c 99 --expert-cache 2GiB --host-cache 0 --ssd-streaming --prefill-chunk 7 --dtype float32 --cpu"
    assert command("run", "-p", "Hi", "-n", 0, *flags.split()).status == 0
    caches = {"expert_cache": "2GiB", "host_cache": "0", "streaming": True}
    assert loads[0].items() >= (caches | {"context": 99, "prefill_chunk": "7", "dtype": "float32"}).items()
    assert loads[0]["device"] == "cpu"


def test_memory_flags_reach_load(command, loads):
    flags = "--prefill auto:512 --gpu-memory 16GiB --vram-reserve-mib 690 --no-prefetch"
    assert command("run", "-p", "Hi", "-n", 0, *flags.split()).status == 0
    want = {"prefill_chunk": "auto:512", "gpu_memory": "16GiB", "vram_reserve_mib": 690, "prefetch": False}
    assert loads[0].items() >= want.items()


@pytest.mark.slow
def test_a_profile_is_written_at_exit_and_warms_the_next_run(command, tiny_granite, tmp_path):
    flags = "-p H -n 1 -c 32 --raw-prompt --dtype float32 --ssd-streaming --host-cache 0 --expert-profile"
    cold, warm = (command("run", tiny_granite, *flags.split(), tmp_path / "profile.json") for _ in range(2))
    assert "experts: 0.0% from the pool" in cold.err and "experts: 100.0% from the pool" in warm.err


def test_plan_shows_each_tier_without_loading(command, refusal, tiny_granite, monkeypatch):
    monkeypatch.setattr(ds4jax, "load", None)
    result = command("plan", tiny_granite, "--expert-cache", 3, "--host-cache", 5, "-c", 99)
    assert result.status == 0
    for text in ("context of 99 tokens", "pool of 3 of 16 experts", "cache of 5 experts", "Disk"):
        assert text in result.out
    assert "holds no expert" in refusal(1, "plan", tiny_granite, "--expert-cache", "1B")


def test_convert_then_perplexity(command, tiny_granite, tiny_engine, text_file, tmp_path):
    converted = command("convert", tiny_granite, tmp_path / "out")
    assert (converted.status, converted.out) == (0, "") and "100%" in converted.err

    result = command("perplexity", tmp_path / "out", text_file, "-c", 128, "--prefill-chunk", 32, "--dtype", "float32")
    label, value, *rest = result.out.split()
    assert (result.status, label, rest) == (0, "perplexity:", ["over", "99", "tokens"])
    assert float(value) == pytest.approx(tiny_engine.perplexity(tiny_engine.tokenizer.encode(text_file.read_text())))


@pytest.mark.parametrize("words", [[], ["-h"], ["run", "--help"], ["bench", "-h"]])
def test_help(command, words):
    result = command(*words)
    assert (result.status, result.err) == (0, "") and "Usage" in result.out


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("walk", "walk"),
        ("--fast", "--fast"),
        ("run m -p", "-p"),
        ("run m --prompt=", "empty"),
        ("run m -p x --prompt-file f", "not both"),
        ("run m --raw-prompt", "not for a chat"),
        ("plan m --parallel 0", "--parallel must be"),
        ("run m -p x --tmp 1", "--tmp"),
        ("run m -p x y", "y"),
        ("run m -p x -n -1", "-n"),
        ("run m -p x --temp hot", "--temp"),
        ("run m -p x --temp nan", "temperature"),
        ("run m -p x --top-p 2", "top_p"),
        ("run m -p x --spec 9", "spec"),
        ("run m -p x --spec-min-p 2", "--spec-min-p"),
        ("run m -p x --stop=", "stop string"),
        ("run m -p x --dtype int8", "--dtype"),
        ("run m -p x --expert-cache lots", "--expert-cache"),
        ("run m -p x --host-cache 12G", "--host-cache"),
        ("run m -p x --prefill-chunk 99999", "--prefill-chunk"),
        ("run m -p x --prefill auto:0", "--prefill"),
        ("plan m --gpu-memory 16", "--gpu-memory"),
        ("plan m --vram-reserve-mib -1", "--vram-reserve-mib"),
        ("run m -p x --cuda --cpu", "not both"),
        ("convert m", "(?i)out"),
        ("convert m out --quantize q4", "--quantize"),
        ("perplexity m f -c 0", "--ctx"),
    ],
)
def test_a_bad_command_line_is_one_line_and_status_2(refusal, line, named):
    assert re.search(named, refusal(2, *line.split()))


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    good = write_deepseek(folder / "good.gguf", layers=1, experts=6, expert_dim=256)
    data = good.read_bytes()
    (folder / "short.gguf").write_bytes(data[:-1000])
    (folder / "header.gguf").write_bytes(data[:1000])
    (folder / "page.gguf").write_text("<!DOCTYPE html><html>Not found</html>")
    rewrite_gguf(good, folder / "tensor.gguf", drop_tensors=["blk.0.attn_kv.weight"])
    rewrite_gguf(good, folder / "shard.gguf", shards=2)[1].unlink()
    rewrite_gguf(good, folder / "type.gguf", retype={"blk.0.attn_kv.weight": "TQ2_0"})
    rewrite_gguf(good, folder / "llama.gguf", set_keys={"general.architecture": "llama"})
    rewrite_gguf(good, folder / "fork.gguf", rename={"output_hc_fn.weight": "hc_head_fn.weight"})
    return folder


@pytest.mark.parametrize(
    "line", ["run {} -p Hi", "convert {} {out}", "perplexity {} {f}", "bench -m {} --prompt-file {f}"]
)
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("short.gguf", "cut short"),
        ("header.gguf", "cut short"),
        ("page.gguf", "not a GGUF"),
        ("tensor.gguf", "'blk.0.attn_kv.weight' is missing"),
        ("shard-00001-of-00002.gguf", "shard-00002-of-00002.gguf: no such file"),
        ("type.gguf", "TQ2_0"),
        ("llama.gguf", "'llama'"),
        ("fork.gguf", "old llama.cpp fork"),
        ("absent\n.gguf", "no such file"),
    ],
)
def test_a_damaged_model_is_one_line_and_status_1(refusal, damaged, text_file, tmp_path, line, name, cause):
    words = [word.format(damaged / name, out=tmp_path / "out", f=text_file) for word in line.split()]
    assert cause in refusal(1, *words)


def test_a_bad_text_is_refused_before_the_model_is_opened(refusal, tmp_path):
    (tmp_path / "empty").touch()
    assert "is empty" in refusal(1, "perplexity", "m", tmp_path / "empty")
    assert "cannot read" in refusal(1, "run", "m", "--prompt-file", tmp_path / "absent")


def test_cuda_is_used_or_refused(command, tiny_granite):
    result = command("run", tiny_granite, "-p", "Hi", "-n", 0, "--cuda")
    assert (result.status, "no NVIDIA GPU" in result.err) == ((0, False) if ON_GPU else (1, True))


def test_running_out_of_memory_is_one_line(refusal, monkeypatch):
    def load(*_, **__):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory\nwhile allocating")

    monkeypatch.setattr(ds4jax, "load", load)
    assert "out of memory" in refusal(1, "run", "-p", "Hi")


def test_a_fault_of_the_device_is_one_line(refusal, monkeypatch):
    def load(*_, **__):
        raise jax.errors.JaxRuntimeError("INTERNAL: CUDA_ERROR_ILLEGAL_ADDRESS\nat some place")

    monkeypatch.setattr(ds4jax, "load", load)
    assert "ILLEGAL_ADDRESS; `ds4jax doctor`" in refusal(1, "run", "-p", "Hi")
