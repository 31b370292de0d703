"""Every kernel, at the shapes of the real models."""

import itertools

from benchmarks.cases import deepseek, host, qwen
from benchmarks.cases.operands import Case, Step

__all__ = ["Case", "every_case", "runnable_cases"]


def runnable_cases(tokens: int, batch: int = 1) -> list[Case]:
    return [*deepseek.cases(Step(batch, tokens)), *qwen.cases(Step(batch, tokens))]


def every_case(tokens: int, batch: int = 1) -> list[Case]:
    on_host = (
        host.paging_cases(batch * tokens),
        host.record_cases(Step(batch, tokens)),
        host.mailbox_cases(batch * tokens),
    )
    return list(itertools.chain(runnable_cases(tokens, batch), *on_host))
