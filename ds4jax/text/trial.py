"""Compiling a grammar in a process of its own first.

llguidance has limits, but a small schema can pass them all: a chain of a thousand `$ref`s overflows its stack, which
ends the process, and thirty patterns under one `allOf` keep it busy, where nothing can interrupt it.
"""

import functools
import re
import signal
import subprocess
import sys

from converters import Ds4jaxError

MAX_CPU_SECONDS = 2.0
# Its stack is a quarter of a thread's usual one, so what fits there fits here with room to spare.
# It imports the compiled module alone: the package around that takes ten times as long.
PROGRAM = """
import resource, signal, sys, threading
sys.path.append(sys.argv[1])
from _lib import LLMatcher, LLParserLimits, LLTokenizer

grammar, _, text = sys.stdin.buffer.read().partition(b"\\0")
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal.setitimer(signal.ITIMER_PROF, float(sys.argv[2]))
threading.stack_size(2**21)
def run():
    matcher = LLMatcher(LLTokenizer("byte"), grammar.decode(), log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.consume_tokens(list(text))
    matcher.compute_bitmask()  # some faults show only now
    sys.stdout.buffer.write(matcher.get_error().encode())
threading.Thread(target=run).start()
"""


def try_grammar(grammar: str, text: str = "") -> None:
    """Raises if it cannot be enforced, or cannot begin with `text`. It may name only the tokens 0 to 255."""
    if objection := _objection(grammar, text):
        raise Ds4jaxError(f"the schema cannot be enforced: {cause_of(objection)}")


@functools.lru_cache(maxsize=64)
def _objection(grammar: str, text: str) -> str:
    """llguidance's, if it has one. It is kept, since a client sends the same schema in every turn."""
    import llguidance

    command = [sys.executable, "-I", "-S", "-c", PROGRAM, llguidance.__path__[0], str(MAX_CPU_SECONDS)]
    sent = f"{grammar}\0{text}".encode()
    try:
        trial = subprocess.run(command, input=sent, capture_output=True, start_new_session=True)
    except OSError as error:
        raise Ds4jaxError(f"cannot start the process that checks a schema: {error.strerror}") from None
    if trial.returncode == -signal.SIGPROF:
        raise Ds4jaxError(f"the schema is too complex to enforce: it takes over {MAX_CPU_SECONDS:g} s to compile")
    if trial.returncode < 0:
        raise Ds4jaxError("the schema is too complex to enforce: it nests too deeply, counting its references")
    if trial.returncode:
        cause = trial.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Ds4jaxError(f"the process that checks a schema failed: {cause}")
    return trial.stdout.decode()


def cause_of(error: str) -> str:
    """One line, without the excerpt of the grammar that follows it."""
    message = re.split(r"\n *[0-9]+ \||<non-verbose/>|, traceback:", error)[0]
    return " ".join(message.rpartition("JSON schema: ")[2].split())[:200]
