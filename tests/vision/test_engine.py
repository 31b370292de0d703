"""Images through the Python interface, against the plain NumPy model. The encoder is checked in `test_fixture`."""

import dataclasses

import jax
import numpy as np
import pytest
from msgspec.structs import replace

from ds4jax import Ds4jaxError
from ds4jax.memory import plan
from ds4jax.messages import Request, Token
from ds4jax.options import DraftOptions
from ds4jax.runtime import vision
from ds4jax.runtime.runner import ModelRunner
from ds4jax.scheduler.scheduler import Scheduler
from ds4jax.text.images import measured, placed
from tests.memory.answers import GREEDY, Answer, scheduler_for
from tests.qwen_files import load_unoptimised, qwen_draft_logits, qwen_logits
from tests.runtime.drafters.watched import watched_head
from tests.vision.pictures import END, PAD, START, by_hand, noise, png

TEXT = np.random.default_rng(0).integers(0, 90, 300).tolist()
IMAGES = png(0, 96, 160), png(1, 128, 64)
# The first chunk ends inside the first image. The second ends inside the block of the last token.
TOKENS = [*TEXT[:24], START, *[PAD] * 15, END, *TEXT[24:28], START, *[PAD] * 8, END]


@pytest.fixture(scope="module")
def engine(seeing):
    options = {"context": 512, "prefill_chunk": 32, "parallel": 2, "image_max_tokens": 256}
    return load_unoptimised(seeing, vision=True, mtp=seeing.with_name("mtp.gguf"), **options)


def close(got, want):
    np.testing.assert_allclose(got, want, atol=2e-4, rtol=0)


def expected(engine, tokens, images=IMAGES):
    return qwen_logits(tokens, **by_hand(engine, tokens, images))


def on_pads(engine, tokens, images):
    return placed([measured(data, engine.loaded.vision.rules) for data in images], tokens, PAD)


def run(scheduler, engine, *prompts, **options):
    found = [Answer(scheduler, tokens, 6, images=on_pads(engine, tokens, own), **options) for tokens, own in prompts]
    while not scheduler.idle:
        scheduler.step()
    for (tokens, images), answer in zip(prompts, found, strict=True):
        logits = expected(engine, tokens + answer.tokens[:-1], images)[-6:]
        assert answer.tokens == logits.argmax(1).tolist()
        close([drawn.logprob for drawn in answer.drawn], jax.nn.log_softmax(logits).max(1))
    return [answer.sequence for answer in found]


def test_chunks_may_end_inside_an_image_and_any_source_will_do(engine, tmp_path):
    (tmp_path / "first.png").write_bytes(IMAGES[0])
    close(engine.logits(TOKENS, images=[tmp_path / "first.png", noise(1, 128, 64)]), expected(engine, TOKENS))


def test_so_may_sub_chunks(engine, monkeypatch):
    monkeypatch.setattr(plan, "SUB_CHUNK", 32)
    monkeypatch.setattr(engine.loaded.chunks, "cut", lambda count: [(count, 96)])
    close(engine.logits(TOKENS, images=IMAGES), expected(engine, TOKENS))


def test_a_session_decodes_straight_after_an_image_and_is_saved_forked_and_rewound(engine, tmp_path, any_loop):
    tokens, session = [*TOKENS[:-1], *TEXT[:5]], any_loop(engine).session()
    want = expected(engine, tokens)[-5:]
    session.prefill(tokens[:42], IMAGES[:1])
    session.prefill(tokens[42:-5], IMAGES[1:])
    session.save(tmp_path / "session")
    for own in (session.fork(), engine.restore(tmp_path / "session"), session):
        close([own.decode(token) for token in tokens[-5:]], want)
    with pytest.raises(Ds4jaxError, match="inside the image from 25 to 40"):
        session.rewind(30)
    session.rewind(41)
    close(session.prefill(TEXT[:9]), expected(engine, [*tokens[:41], *TEXT[:9]])[-1])


def test_a_saved_sessions_images_are_encoded_again_by_another_engine_and_never_dropped(engine, tmp_path):
    (session := engine.session()).prefill(TOKENS, IMAGES)
    session.save(path := tmp_path / "session")
    other = dataclasses.replace(engine.loaded, identity=engine.loaded.identity._replace(state="another"))
    close(type(engine)(other, engine.tokenizer).restore(path).decode(7), expected(engine, [*TOKENS, 7])[-1])
    with pytest.raises(Ds4jaxError, match="has images, so load the model with vision"):
        type(engine)(dataclasses.replace(other, vision=None), engine.tokenizer).restore(path)


@pytest.mark.slow
def test_clients_with_and_without_images_share_a_batch_and_then_its_slots(engine, any_loop):
    scheduler = scheduler_for(any_loop(engine), 2)
    run(scheduler, engine, (TOKENS, IMAGES), (TEXT[:20], []))
    run(scheduler, engine, (TEXT[5:25], []), (TEXT[9:40], []))


@pytest.mark.slow
def test_the_head_drafts_after_an_image_as_its_equations_say(engine):
    seen = {}
    loaded = dataclasses.replace(engine.loaded, head=watched_head(seen)(**vars(engine.loaded.head)))
    scheduler = Scheduler(ModelRunner(loaded, 2, DraftOptions(4, 0)), ())
    sequence, _ = run(scheduler, engine, (TOKENS, IMAGES), (TEXT[:70], []), forced_acceptance=0.0)
    jax.effects_barrier()
    text = sequence.hashes.tokens
    own = {start: logits for start, logits in seen.items() if len(TOKENS) <= start < len(text)}
    assert sequence.drafted > sequence.accepted and len(own[len(TOKENS)]) == 3
    for start, logits in own.items():
        want = qwen_draft_logits(text[: start + 1], len(logits), **by_hand(engine, text, IMAGES))
        close([logits[index] for index in sorted(logits)], want)


def test_the_prefix_cache_tells_images_apart_and_keeps_what_precedes_the_one_that_differs(engine):
    tokens, scheduler = [*TEXT[:40], *TOKENS, *TEXT[:40]], scheduler_for(engine)
    asked = [IMAGES, (IMAGES[0], png(2, 128, 64)), (png(3, 96, 160), IMAGES[1]), IMAGES]
    cached = [run(scheduler, engine, (tokens, own), boundaries=[40, 84])[0].cached for own in asked]
    assert cached == [0, 84, 40, len(tokens) - 1]


def test_the_whole_digest_and_the_grid_name_an_images_state(engine):
    first, second = on_pads(engine, TOKENS, IMAGES)
    others = replace(second, digest=second.digest[:-1] + b"?"), replace(second, rows=2, columns=4)
    names = (scheduler_for(engine).sequence(Request(TOKENS, 1, images=[first, x]), print) for x in (second, *others))
    before, after = zip(
        *((own.hashes.tail(second.start), own.hashes.tail(second.start + 1)) for own in names), strict=True
    )
    assert (len(set(before)), len(set(after))) == (1, 3)


def test_a_fault_in_mid_answer_computes_the_images_again(engine, monkeypatch):
    def fail_once(*args):
        monkeypatch.undo()
        raise RuntimeError("fault")

    scheduler, reports = scheduler_for(engine), []
    request = Request(TOKENS, 6, sampling=GREEDY, seed=0, images=on_pads(engine, TOKENS, IMAGES), continued=False)
    scheduler.waiting.append(sequence := scheduler.sequence(request, reports.append))
    while not sequence.drawn:
        scheduler.step(pause=True)
    monkeypatch.setattr(ModelRunner, "execute", fail_once)
    with pytest.raises(RuntimeError, match="fault"):
        scheduler.step()
    while not scheduler.idle:
        scheduler.step()
    tokens = [report.token for report in reports if isinstance(report, Token)]
    assert tokens == expected(engine, TOKENS + tokens[:-1])[-6:].argmax(1).tolist()


def test_generate_takes_images_apart_or_among_a_messages_parts(engine):
    parts = [{"type": "image", "image": IMAGES[0]}, {"type": "text", "text": "<|image_pad|> is what?"}]
    answer = engine.generate(parts[1]["text"], images=IMAGES[:1], temperature=0, max_tokens=4, spec=0)
    list(answer)
    assert answer.prompt_tokens == engine.prompt_tokens([{"role": "user", "content": parts}])
    assert f"user\n<|vision_start|>{'<|image_pad|>' * 15}<|vision_end|><|image_pad|> is" in engine.tokenizer.decode(
        answer.prompt_tokens, special=True
    )
    assert answer.prompt_tokens.count(PAD) == 15
    assert answer.tokens == expected(engine, answer.prompt_tokens + answer.tokens[:-1])[-4:].argmax(1).tolist()


@pytest.mark.parametrize(
    ("tokens", "images", "message"),
    [
        (TOKENS, IMAGES[:1], "1 images, and 2 runs"), (TOKENS, IMAGES[::-1], "image 1 takes 8 tokens, and its run"),
        (TOKENS, IMAGES[0], "must be a list"), (TOKENS, [IMAGES[0], IMAGES[1][:999]], "2 cannot be used: it is dam"),
        (TOKENS, ["absent.png", 3], "absent.png: no such file"), (TOKENS, [3], "image 1 cannot be used"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)  # fmt: skip
def test_bad_images_are_refused_and_the_session_is_as_it_was(engine, tokens, images, message):
    session = engine.session()
    with pytest.raises(Ds4jaxError, match=message):
        session.prefill(tokens, images)
    close(session.prefill(TEXT[:30]), qwen_logits(TEXT[:30])[-1])


def test_an_engine_with_no_encoder_refuses_images(tiny_engine):
    with pytest.raises(Ds4jaxError, match="load the model with vision"):
        tiny_engine.generate("What is this?", images=IMAGES)


def test_the_encoder_gives_the_same_in_any_tiles_and_a_photo_is_scaled_down(engine, seeing, monkeypatch):
    pixels, rules = np.asarray(noise(0, 32 * 5, 32 * 13)), engine.loaded.vision.rules  # four patches past a tile
    mmproj = vision.Mmproj(next(seeing.parent.glob("mmproj*")), 32)
    monkeypatch.setitem(vision.TILES, engine.loaded.device.platform, 52)
    other = vision.ImageEncoder(mmproj, rules, engine.loaded.device, "float32")
    mmproj.close()
    np.testing.assert_allclose(other.encode(pixels), engine.loaded.vision.encoder.encode(pixels), atol=1e-5)
    assert measured(png(0, 3024, 4032), rules).size <= 256
