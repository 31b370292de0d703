"""`tune`."""

import dataclasses
import functools
import hashlib
import math
import time
from pathlib import Path
from typing import Annotated

import typer

from converters import Ds4jaxError
from converters.arguments import file_path
from converters.model import settings_text
from ds4jax.api.engine import Engine
from ds4jax.cli.common import MODEL_HELP, checking_flags
from ds4jax.cli.loading import DRAFTING, Loading, with_loading
from ds4jax.console import Wait, say
from ds4jax.models.lora import add_lora, lora_of, matrix_shapes, with_lora
from ds4jax.options import ClusterOptions, TuneOptions
from ds4jax.runtime.adapters import MANIFEST, Saved, Training, claim, open_adapter, write_adapter
from ds4jax.runtime.edits import read_edits
from ds4jax.runtime.loading import load_model
from ds4jax.runtime.opening import planned
from ds4jax.runtime.programs import options_everywhere
from ds4jax.text import Tokenizer, chat_format
from ds4jax.tuning.chats import Chats, Example, examples_of, read_chats

CONTEXT = 4096
# Flags that mean nothing to training.
UNUSED = "parallel", "kv", "kv_resident", "layer_split", "check", "prefetch", *DRAFTING, *vars(ClusterOptions())


def _saved_run(folder: Path, run: str) -> Saved | None:
    if not (folder / MANIFEST).exists():
        return None
    if not (training := (saved := open_adapter(folder)).manifest.training) or training.run != run:
        raise Ds4jaxError(
            f"{folder} holds an adapter from another model, other chats or other options: delete it, or name another"
        )
    return saved


def _train(
    engine: Engine, examples: list[list[Example]], options: TuneOptions, folder: Path, run: str, saved: Saved | None
) -> None:
    from ds4jax.tuning.trainer import Course, Trainer

    course, model, stage = Course(len(examples), options), engine.model, engine.loaded.pipeline.stages[0]
    if saved:
        model = with_lora(model, saved.lora(model.blueprint.architecture, matrix_shapes(model)))
    elif not lora_of(model):
        model = add_lora(model, options.rank, alpha=options.alpha, targets=options.patterns, seed=options.seed)
    trainer, first = Trainer(model, course, engine.context), 0
    if saved and saved.manifest.training:
        trainer.resume(first := saved.manifest.training.step, saved.array)
        say(f"resuming after step {first:,}")
    if (plan := engine.loaded.plan).streaming:  # training only reads the expert cache, and a prompt fills it
        engine.session().prefill([token for own in examples[:1000] for token in own[0].tokens][: plan.chunk])
    pools, held_out = engine.pools, [example for chat in course.held_out for example in examples[chat]]
    say(f"training on {len(examples) - len(course.held_out):,} chats, with {len(course.held_out):,} held out")

    def score(step: int) -> None:
        if held_out:
            with stage.stepping():
                loss = trainer.loss(pools, held_out)
            print(f"step {step}/{course.steps}: held-out loss {loss:.4f}", flush=True)

    score(first)
    for step in range(first + 1, course.steps + 1):
        own, start = [example for chat in course.chats_of(step - 1) for example in examples[chat]], time.perf_counter()
        with stage.stepping():
            loss = trainer.step(pools, own)
        if math.isnan(loss):
            raise Ds4jaxError(f"the loss or its gradient is not finite at step {step}: try a lower --learning-rate")
        speed = sum(len(example.tokens) for example in own) / (time.perf_counter() - start)
        print(f"step {step}/{course.steps}: loss {loss:.4f}, {speed:.1f} tokens/s", flush=True)
        if step % options.save_every == 0 or step == course.steps:
            moments = trainer.moments if step < course.steps else None
            write_adapter(folder, trainer.model, Training(run, step, course.steps), moments)
            score(step)


def _tune(model: str, chats: Chats, folder: Path, options: TuneOptions, loading: Loading) -> None:
    from ds4jax.tuning.trainer import training_bytes  # only here, so that other commands start without optax

    with planned(model, loading.options, functools.partial(training_bytes, options=options)) as opened:
        files, start = opened.files, time.perf_counter()
        settings = dataclasses.replace(options, save_every=1), read_edits(loading.options, files).digest
        sample = settings_text(files), files.read("token_embd", range(1)).tobytes(), [*files.expert_layouts]
        run = hashlib.sha256(repr((sample, chats.digest, settings)).encode()).hexdigest()
        saved = _saved_run(folder, run)
        if saved and (training := saved.manifest.training) and training.step >= training.steps:
            files.close()
            return say(f"{folder} is finished already")
        tokenizer = Tokenizer(files.vocabulary, files.architecture)
        chat = chat_format(tokenizer, files.vocabulary, files.architecture)
        examples = examples_of(chats, chat, tokenizer, files.vocabulary, opened.plan.context)
        with Wait("loading", of_bytes=True) as progress:
            engine = Engine(load_model(opened, loading.options, progress), tokenizer)
    say(f"loaded in {time.perf_counter() - start:.1f} s: {engine}")
    _train(engine, examples, options, folder, run, saved)
    say(f"wrote {folder} in {time.perf_counter() - start:.1f} s: use it with --lora")


@with_loading(without=UNUSED, own=TuneOptions, context=CONTEXT)
def tune(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    data: Annotated[str, typer.Argument(help='Chats, one on each line: {"messages": [...]}; - is standard input.')],
    out: Annotated[str, typer.Option(help="The adapter's folder.")],
    *,
    options: TuneOptions,
    loading: Loading,
) -> None:
    """Train a LoRA adapter on the assistant's answers. If it is stopped, the same command resumes."""
    with checking_flags():
        folder = file_path("--out", out)
    chats = read_chats(data)
    with claim(folder), options_everywhere():
        _tune(model, chats, folder, options, loading)
