import contextlib
import dataclasses
import random
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import psutil
import pytest

from converters.errors import Ds4jaxError
from ds4jax.text import Tokenizer, chat_format, renderer, sandbox
from ds4jax.text.sandbox import Sandbox
from tests.serving import until

ECHO = "{% for m in messages %}{{ m.content }}{% endfor %}"
HELLO = [{"role": "user", "content": "hello"}]
MEMORY, TIME = "needs more than 64 MiB", r"ran for more than 0\.2 s"


def sandboxed(vocabulary, template):
    return Sandbox(dataclasses.replace(vocabulary, chat_template=template), datetime.now)


def renderer_process():
    return next(child for child in psutil.Process().children() if renderer.__file__ in child.cmdline())


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", TIME),
        ("{{ 9 ** (9 ** 9) }}", TIME),
        ("{{ 'a' * 10 ** 10 }}", MEMORY),
        (
            "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            f"{MEMORY}|{TIME}",
        ),
        ("{{ 'a\nb' | indent(10 ** 10) }}", MEMORY),
        ("{{ '{:9999999999}'.format(1) }}", MEMORY),
        ("{{ 'a' | center(10 ** 6) }}", "wrote more than 26.,... characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('a' * 10 ** 6) }}", "failed: a{500}$"),
        pytest.param("a" * 2**18, "limit of 256 KiB", id="long"),
        ("{{ '\\udd017\\udd01' }}", "made up a turn"),
        ("{{ '\\udd010\\udd01' * 5 }}", "more than 4 times"),
    ],
)
def test_a_greedy_template_fails_in_one_line(tokenizer, vocabulary, monkeypatch, template, cause):
    monkeypatch.setattr(sandbox, "SECONDS", 0.2)
    monkeypatch.setattr(sandbox, "MEMORY_BYTES", 64 << 20)
    chat = chat_format(tokenizer, dataclasses.replace(vocabulary, chat_template=template), "granitemoe")
    with pytest.raises(Ds4jaxError, match=cause):
        chat.render(HELLO, thinking=False)


def test_the_limits_grow_with_the_conversation(vocabulary):
    messages = [{"role": "user", "content": "é \udc3c" * 500}] * 2000
    assert sandboxed(vocabulary, ECHO).render(messages) == "é \udc3c" * 1_000_000


def test_threads_get_their_own_answers_after_the_child_is_killed(vocabulary):
    template, texts = sandboxed(vocabulary, ECHO), [str(i) for i in range(40)]
    template.render(HELLO)
    (child := renderer_process()).kill()
    until(lambda: child.status() == psutil.STATUS_ZOMBIE)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: template.render([{"content": text}]), texts)) == texts


def test_an_interrupted_request_leaves_no_answer_for_the_next(vocabulary):
    (template := sandboxed(vocabulary, ECHO)).render(HELLO)
    (child := renderer_process()).suspend()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            template.render(HELLO)
    finally:
        signal.signal(signal.SIGALRM, previous)
    with contextlib.suppress(psutil.NoSuchProcess):
        child.resume()
    assert template.render([{"content": "next"}]) == "next"


def test_added_tokens_match_as_a_list_of_the_longest_first_does(vocabulary):
    rng = random.Random(0)
    added = ["".join(rng.choices("a|(", k=rng.randint(2, 5))) for _ in range(40)] + ["b" * n for n in range(1, 129)]
    words = dataclasses.replace(vocabulary, tokens=added, merges=[], control=[*range(168)], user_defined=[], stops=[0])
    flat = re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True)))})")
    text = "".join(rng.choices("a|(b", k=3000)) + "b" * 300
    assert Tokenizer(words, "granitemoe").added_pattern.split(text) == flat.split(text)
