"""`run`, `convert` and `perplexity`."""

import contextlib
import time
from typing import Annotated, Any

import typer

import ds4jax
from ds4jax.chat.requests import ChatRequest
from ds4jax.chat.service import Service
from ds4jax.checks import checked_seed
from ds4jax.cli import sampling
from ds4jax.cli.common import MODEL_HELP, UsageError, checking_flags
from ds4jax.cli.loading import DRAFTING, Loading, with_loading
from ds4jax.console import Wait, say
from ds4jax.options import DEFAULT_MODEL, given_filters
from ds4jax.runtime.runner import ModelRunner
from ds4jax.scheduler.grammar import Grammars
from ds4jax.scheduler.serving import SchedulerThread
from ds4jax.text import StopStrings, read_text
from ds4jax.text.images import checked_file


def _statistics(answer: ds4jax.Generation) -> str:
    read, written = len(answer.prompt_tokens), len(answer.tokens)
    prompt = f"prompt: {read} tokens, {read / answer.prefill_seconds:.1f} tokens/s"
    speed = f", {(written - 1) / answer.decode_seconds:.1f} tokens/s" if written > 1 else ""
    ending = ", cut off at the limit" if answer.finish_reason == "length" else ""
    return f"compile: {answer.compile_seconds:.1f} s; {prompt}; answer: {written} tokens{speed}{ending}"


def _stream(engine: ds4jax.Engine, answer: ds4jax.Generation) -> None:
    try:
        for piece in answer:
            print(piece, end="", flush=True)
    finally:
        if answer.tokens:
            print(flush=True)
    if answer.tokens:
        say(_statistics(answer))
        if answer.drafted:
            say(f"drafts: {answer.accepted} of {answer.drafted} accepted")
        if traffic := engine.traffic:
            say(f"experts: {traffic}")


@with_loading(without=("parallel",))
def run(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", help="What to ask. Default: chat.")] = None,
    prompt_file: Annotated[str | None, typer.Option(help="A file that holds the prompt; - is standard input.")] = None,
    image: Annotated[list[str] | None, typer.Option(help="An image to go with the prompt. May be repeated.")] = None,
    system: Annotated[str | None, typer.Option("--system", "-sys", help="The system prompt.")] = None,
    think: Annotated[bool, typer.Option("--think/--nothink", help="Reason first, if the model can.")] = True,
    raw_prompt: Annotated[bool, typer.Option("--raw-prompt", help="Continue the text, with no chat markers.")] = False,
    tokens: Annotated[int | None, typer.Option("--tokens", "-n", min=0, help="The most tokens to generate.")] = None,
    effort: sampling.EffortLevel = None,
    temp: sampling.Temperature = None,
    top_k: sampling.TopK = None,
    top_p: sampling.TopP = None,
    min_p: sampling.MinP = None,
    repetition_penalty: sampling.RepetitionPenalty = None,
    presence_penalty: sampling.PresencePenalty = None,
    frequency_penalty: sampling.FrequencyPenalty = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the answer at this text. May be repeated.")] = None,
    *,
    loading: Loading,
) -> None:
    """Answer one prompt; or with none, chat."""
    if prompt is not None and prompt_file is not None:
        raise UsageError("give one of -p TEXT and --prompt-file FILE, not both")
    with checking_flags():  # before the wait for the model
        filters = given_filters(temp, top_k, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty)
        checked_seed(seed)
        StopStrings(stop or ())
    images = [checked_file(name) for name in image or ()]
    loading = loading.but(vision=loading.options.vision or bool(images))
    if prompt is None and prompt_file is None:
        if raw_prompt:
            raise UsageError("--raw-prompt is not for a chat: give -p TEXT or --prompt-file FILE")
        loading.stay_alone("a chat")
        from ds4jax.cli.chat import chat  # only here, so that other commands run without the line editor

        template = ChatRequest(
            thinking=think, effort=effort, max_tokens=tokens, stop=stop or (), filters=filters, seed=seed
        )
        with loading.engine(model) as engine:
            runner, tokenizer = ModelRunner(engine.loaded, 1, loading.drafts), engine.tokenizer
            runner.warm_up(runner.chunks.sizes[:1], decode=True)  # or an answer would stop for its drafts' program
            rules = engine.loaded.vision.rules if engine.loaded.vision else None
            backend = SchedulerThread(runner, Grammars(tokenizer, engine.chat.calls))
            with contextlib.closing(Service(backend, tokenizer, engine.chat, images=rules)) as replies:
                chat(replies, template, system=system, images=images)
        return
    text = prompt if prompt is not None else read_text(str(prompt_file))
    if not text.strip():
        raise UsageError("the prompt is empty")

    options: Any = (
        filters | vars(loading.drafts) | {"system": system, "thinking": think, "effort": effort, "raw": raw_prompt}
    )
    with loading.engine(model) as engine:
        _stream(engine, engine.generate(text, images=images, max_tokens=tokens, stop=stop or (), seed=seed, **options))


def convert(
    source: Annotated[str, typer.Argument(help="A GGUF file (any shard), safetensors folder or hub id.")],
    out: Annotated[str, typer.Argument(help="The checkpoint's folder.")],
    quantize: Annotated[str | None, typer.Option(help="q8_0 stores float matrices in 8 bits.")] = None,
    link_experts: Annotated[
        bool, typer.Option("--link-experts", help="Leave the experts, and any n-gram table, in the GGUF.")
    ] = False,
    ple_gguf: Annotated[str | None, typer.Option(help="The GGUF with Qwen's n-gram table, if it lies apart.")] = None,
) -> None:
    """Write a checkpoint. If it is stopped, the same command resumes."""
    if quantize is not None and quantize.lower() != "q8_0":
        raise UsageError(f"--quantize must be 'q8_0', not {quantize!r}")
    start = time.perf_counter()
    with Wait("converting", of_bytes=True, late=True) as progress:  # a download may come first
        ds4jax.convert(source, out, quantize=quantize, link_experts=link_experts, ple_gguf=ple_gguf, progress=progress)
    say(f"converting: 100%, wrote {out} in {time.perf_counter() - start:.1f} s")


@with_loading(without=("parallel", *DRAFTING))
def perplexity(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    file: Annotated[str, typer.Argument(help="A text file; - is standard input.")],
    *,
    loading: Loading,
) -> None:
    """Measure how well the model predicts a text."""
    if not (text := read_text(file)):
        raise ds4jax.Ds4jaxError(f"{file} is empty")
    with loading.engine(model) as engine:
        tokens = engine.tokenizer.encode(text)
        print(f"perplexity: {engine.perplexity(tokens):.4f} over {len(tokens) - 1} tokens")
