"""Starting a kernel while the one before it runs: CUDA's programmatic dependent launch, from Hopper on.

A kernel prefetches, waits for the end of those before it, and then *hands over*: the next may start, and do likewise.
XLA's fusions wait too, but the assembler moves some of their loads above the wait. So a kernel hands over only if no
fusion can come straight after it and read its outputs, which is known once the program is compiled.
"""

import functools
import operator
import re

import jax

from pallas_kernels.simt import lowering

overlapping = jax.make_user_context(False)  # for tracing a program that will be given to `launching.allow_overlap`

PARAMETER = "hands_over"  # a kernel's last
# No clock reads -1, but no load is moved above an exit.
_AWAIT_EARLIER = f"""{{.reg .pred p; .reg .s64 x;
griddepcontrol.wait; mov.u64 x, %clock64; setp.eq.s64 p, x, -1; @p exit;
ld.param.s64 x, [{PARAMETER}]; setp.ne.s64 p, x, 0; @p griddepcontrol.launch_dependents;}}"""
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?(%\S+) = .*? ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$", re.MULTILINE)
_NO_LAUNCH = {"bitcast", "get-tuple-element", "tuple"}


def await_earlier() -> None:
    lowering.emit(lambda: lowering.ptx(_AWAIT_EARLIER, []), [])


def survey(hlo: str, target: str) -> dict[int, bool]:
    """For each kernel in a compiled program's text: whether it may hand over, wherever it is called.

    Sets of calls are bits. What `holds` a call's output is only a view of it; what comes `after` a call has waited
    for a launch that waited for that call.
    """
    holds, after, numbers, exposed = dict[str, int](), dict[str, int](), list[int](), 0
    for name, opcode, operands, attributes in _INSTRUCTION.findall(hlo):
        names = re.findall(r"%[\w.-]+", operands)
        read, ended = (functools.reduce(operator.or_, (own.get(x, 0) for x in names), 0) for own in (holds, after))
        if opcode in _NO_LAUNCH:
            holds[name], after[name] = read, ended
        elif f'custom_call_target="{target}"' in attributes:
            holds[name], after[name] = 1 << len(numbers), ended | read
            numbers += map(int, re.findall(r"kernel = (\d+)", attributes))
        else:
            after[name] = ended | read * (opcode == "fusion")
        if opcode == "tuple" or not (opcode in _NO_LAUNCH or name in holds):  # a tuple may leave the computation
            exposed |= read & ~ended
    held = {number for place, number in enumerate(numbers) if exposed >> place & 1}
    return {number: number not in held for number in numbers}
