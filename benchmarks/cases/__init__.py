"""Every kernel, at the shapes of the real models."""

from benchmarks.cases import deepseek, host, qwen
from benchmarks.cases.operands import Case

__all__ = ["Case", "every_case", "runnable_cases"]


def runnable_cases(tokens: int) -> list[Case]:
    return [*deepseek.cases(tokens), *qwen.cases(tokens)]


def every_case(tokens: int) -> list[Case]:
    return [
        *runnable_cases(tokens),
        *host.paging_cases(tokens),
        *host.record_cases(tokens),
        *host.mailbox_cases(tokens),
    ]
