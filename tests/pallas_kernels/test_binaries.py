"""Building kernels in other processes, keeping them, and launching them. On a GPU, every kernel's test does so too."""

import functools
import importlib.util
import re
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.extend import backend

from benchmarks.cases import every_case
from pallas_kernels import binaries, cpu, simt
from pallas_kernels.binaries import assembling, builders, encoding, launching, overlap, tasks
from pallas_kernels.moe import run_experts
from pallas_kernels.paging import fetch
from pallas_kernels.paging.directory import TALLY_SIZE
from pallas_kernels.quant import FORMATS, ExpertLayout

LAYOUT = ExpertLayout.of(*[FORMATS["Q8_0"]] * 3, embed=128, hidden=128)
HAS_CUDA = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
REAL_BUILDER = builders.BUILDER
starts = jax.make_user_context(None)


def words(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    monkeypatch.setattr(launching, "works", lambda: True)
    monkeypatch.setattr(builders, "BUILDER", (sys.executable, "-m", "tests.pallas_kernels.scripted_builder"))
    monkeypatch.setattr(builders, "IDLE_SECONDS", 1)
    yield tmp_path / builders.FORMAT
    jax.config.update("jax_compilation_cache_dir", before)
    forget()


def forget():
    launching.builds.clear(), builders._builds.clear()  # noqa: SLF001


def lowered(operation, *operands, **options):
    """As a new process would."""
    forget()
    with starts(object()):
        traced = jax.jit(lambda *given: operation(*given, **options, backend="gpu")).trace(*operands)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def start(limit=10.0, tokens=1):
    """Returns the numbers that a program launches, in order."""
    operands = jax.ShapeDtypeStruct((tokens, 128), np.float32), words(4, LAYOUT.record_words), words(tokens, 2)
    text = lowered(run_experts, *operands, layout=LAYOUT, limit=limit, experts=4)
    assert "mosaic" not in text
    return list(map(int, re.findall(r"kernel = (\d+)", text)))


def built(**task):
    numbers = start(**task)
    found = launching.builds[numbers[0]].result()
    assert [binary.number for binary in found] == numbers
    return found


def test_a_program_does_not_wait_for_its_kernels_and_a_second_start_builds_none(folder):
    assert len(start()) == 2 and binaries.pending()
    (build,) = set(launching.builds.values())
    assert [binary.name for binary in build.result()] == ["matvec_Q8_0_128x128"] * 2
    assert start() and not binaries.pending() and built() == build.result()
    assert len(list(folder.iterdir())) == 1


def test_a_file_that_is_damaged_or_cannot_be_written_only_costs_time(folder):
    first = built()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    for damaged in (b"", whole[:-1], whole.replace(b"matvec", b"natvec")):
        path.write_bytes(damaged)
        assert built()[0].name == first[0].name and path.read_bytes() != damaged
    path.unlink(), path.mkdir()
    assert built()[0].name == first[0].name and list(folder.iterdir()) == [path]
    path.rmdir(), folder.rmdir(), folder.touch()
    assert built()[0].name == first[0].name


def test_whatever_changes_a_kernel_changes_its_number(folder, monkeypatch):
    monkeypatch.setattr(builders, "build", lambda task: None)
    seen = [start(), start(limit=3.0), start(tokens=2)]
    for context in (simt.portable, overlap.overlapping):
        with context(True):
            seen.append(start())
    card = SimpleNamespace(compute_capability="12.0")
    for change in ((tasks, "_SOURCE", ""), (jax, "__version__", ""), (backend, "get_default_device", lambda: card)):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            seen.append(start())
    assert start() == seen[0] and len(set().union(*seen)) == 2 * len(seen)


@pytest.mark.parametrize("tokens", [1, 512])
def test_a_builder_comes_to_the_same_kernels_for_every_operation(folder, monkeypatch, tokens):
    sent = []
    monkeypatch.setattr(builders, "build", lambda task: sent.append(task) or task.key)
    with starts(object()):
        for case in every_case(tokens, 1):
            jax.eval_shape(functools.partial(case.operation, backend="gpu"), *jax.eval_shape(case.operands))
    received = map(encoding.decode, map(encoding.encode, sent))
    numbers = {number: task.key for task in received for number in task.calls()}
    assert len(sent) > 30 and numbers == launching.builds


def test_a_line_makes_only_this_packages_records():
    with pytest.raises(TypeError, match="cannot be given a SimpleNamespace"):
        encoding.encode([SimpleNamespace()])
    with pytest.raises(KeyError):
        encoding.decode(b'["record", "fractions", "Fraction", 1]')


def test_a_builder_that_fails_or_dies_fails_only_its_task(folder):
    for limit, message in ((1, "run_experts: ptxas refused it"), (2, "builds run_experts ended with status 1")):
        with pytest.raises(RuntimeError, match=message):
            built(limit=limit)
    assert built() and len(list(folder.iterdir())) == 1


def test_what_a_kernel_changes_in_place_is_not_copied(folder, monkeypatch):
    monkeypatch.setattr(builders, "build", lambda task: None)
    assert lowered(fetch, words(4, 512), words(TALLY_SIZE), words(3, 2), words(3, 2)).count("operand_alias<") == 2


def test_a_kernel_that_was_not_built_is_an_error_of_its_program():
    """C asks Python for it. The CPU stands in for the card, which is not needed so far."""
    if not launching.works():
        cpu.library().use_driver(launching._loader, None, None)  # noqa: SLF001
    jax.ffi.register_ffi_target("test_launch", jax.ffi.pycapsule(cpu.library().xla_launch), platform="cpu")
    call = jax.ffi.ffi_call("test_launch", words())
    with pytest.raises(jax.errors.JaxRuntimeError, match="not traced from this process's source"):
        jax.jit(lambda x: call(x, kernel=np.int64(7)))(jax.device_put(0, jax.devices("cpu")[0])).block_until_ready()


@pytest.mark.slow
@pytest.mark.skipif(not HAS_CUDA, reason="needs the cuda extra")
@pytest.mark.parametrize("architecture", ["8.6", "9.0", "12.1"])
def test_machine_code_is_built_with_no_card(folder, monkeypatch, architecture):
    monkeypatch.setattr(builders, "BUILDER", REAL_BUILDER)
    monkeypatch.setattr(builders, "_running", 0)
    monkeypatch.setattr(backend, "get_default_device", lambda: SimpleNamespace(compute_capability=architecture))
    with overlap.overlapping(True):
        for binary in built():
            assert binary.cubin.startswith(b"\x7fELF") and sorted(binary.buffers) == list(range(6))
            assert binary.overlaps == (architecture != "8.6") and not binary.shared_bytes


def test_an_older_assembler_is_given_its_own_version_of_ptx(tmp_path):
    (ptxas := tmp_path / "ptxas").write_text(
        """#!/bin/sh
        grep -q 'version 9.0' "$3" && echo "fatal : Unsupported .version 9.0; current version is '8.8'" >&2 && exit 1
        grep -q wrong "$3" && echo "no such instruction" >&2 && exit 1
        cp "$3" "$5"
        """
    )
    ptxas.chmod(0o700)
    assert assembling.assembled(".version 9.0 .target sm_89", str(ptxas))[0] == b".version 8.8 .target sm_89"
    with pytest.raises(RuntimeError, match="no such instruction"):
        assembling.assembled(".version 9.0 .target sm_89 wrong", str(ptxas))


def test_parameters_are_traced_to_their_buffers():
    ptx = """
        .param .u64 .ptr .align 256 k_param_0,
        .param .u64 .ptr .align 256 k_param_1
        ld.param::entry.b64 %rd7, [k_param_0];
        ld.param.u64 %rd8, [k_param_1];
        cvta.to.global.u64 %rd1, %rd8;
        buffer 0, %rd1;
        buffer 1, %rd7;
    """
    assert assembling.buffers_of(ptx) == [1, 0]


def test_a_kernel_hands_over_unless_a_fusion_may_come_straight_after_it():
    def call(name, number, *operands, shape="f32[8]{0}"):
        listed = ", ".join(f"%{operand}" for operand in operands)
        return (
            f'  %{name} = {shape} custom-call({listed}), custom_call_target="ours", config={{kernel = {number} : i64}}'
        )

    hlo = [
        "  %x = f32[8]{0} parameter(0)",
        call("a", 1, "x", shape="(f32[8]{0}, /*index=1*/f32[8]{0})"),
        call("b.1", 2, "a#0"),
        "  %view = f32[2,4]{1,0} bitcast(%b.1)",
        "  %f = f32[8]{0} fusion(%view, %a#1), kind=kLoop, calls=%fused",  # `b` has waited for `a`
        call("c", 3, "f"),
        call("d", 4, "c"),
        call("e", 3, "d"),  # the same kernel as `c`
        "  ROOT %out = (f32[8]{0}, f32[8]{0}) tuple(%e, %d)",
    ]
    assert overlap.survey("\n".join(hlo), "ours") == {1: True, 2: False, 3: False, 4: True}
