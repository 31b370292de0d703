"""The GPU suite's logic, with shell scripts in place of the sanitizer and of Python."""

import sys

import pytest

from pallas_kernels import simt
from tests.reliability import faulty_kernel, gpu_suite

CLEAN = "========= ERROR SUMMARY: 0 errors"
RACE = """========= Error: Race reported between Read access at nvjet_sm90_tss+0xaf0
=========     and Write access at {}+0x2800 [8 hazards]
=========
""".format
THEIRS, OURS = RACE("nvjet_sm90_tss"), RACE("place_mosaic_gpu_kernel")
HAZARDS = "========= RACECHECK SUMMARY: {0} hazards displayed ({0} errors, 0 warnings)".format
FAILED = "========= Target application returned an error\n"
SANITIZER = """
case "$*" in *faulty_kernel) LOG="========= ERROR SUMMARY: $SEEN errors" ;; *)
echo "$XLA_PYTHON_CLIENT_ALLOCATOR $XLA_PYTHON_CLIENT_PREALLOCATE $XLA_FLAGS $*" >> "${0%/*}/calls" ;; esac
while [ "$1" != --log-file ]; do shift; done
echo "$LOG" > "$2"
exit "$STATUS"
"""
PYTHON = """
[ "$1" = -c ] && exit "$NO_GPU"
echo "$*" >> "${0%/*}/calls"
exit "$STATUS"
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name, text in (("compute-sanitizer", SANITIZER), ("python", PYTHON)):
        (tmp_path / name).write_text("#!/bin/sh" + text)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))

    def run(*words, log=CLEAN, status=0, gpu=True, seen=1):
        variables = {"PATH": tmp_path, "XLA_FLAGS": "--kept", "LOG": log, "STATUS": status, "NO_GPU": int(not gpu)}
        for name, value in (variables | {"SEEN": seen}).items():
            monkeypatch.setenv(name, str(value))
        return gpu_suite.main(list(words)), (tmp_path / "calls").read_text().splitlines()

    return run


def test_every_stage_runs_and_the_sanitizer_can_see_overruns(run):
    status, (plain, *sanitized) = run()
    assert status == 0 and "tests/models" in plain and "test_moe.py" in plain
    for tool, call in zip(("memcheck", "racecheck", "synccheck"), sanitized, strict=True):
        flags = "--kept --xla_gpu_enable_command_buffer= --xla_gpu_autotune_level=0"
        assert call.startswith(f"cuda_async false {flags} --tool {tool} ")
        assert "test_moe.py" in call and "tests/models" not in call
        assert ("--kernel-name" in call) == (tool == "memcheck")


def test_a_sanitizer_that_misses_a_planted_fault_fails_the_suite(run, capsys):
    assert run("--stages", "memcheck", seen=0)[0] == 1
    assert "memcheck: FAILED: a planted fault went unseen" in capsys.readouterr().out


def test_stages_and_tests_can_be_chosen(run):
    status, (call,) = run("one.py", "-k", "batch", "--stages", "racecheck")
    assert status == 0 and "--tool racecheck" in call and call.endswith("-k batch one.py")


def test_processes_share_the_tests_and_each_is_watched(run):
    status, calls = run("--stages", "memcheck", "-n", "2")
    assert status == 0 and sorted(call.split("--share=")[1][:3] for call in calls) == ["0/2", "1/2"]
    assert all(" -n0 " in call for call in calls)  # the sanitizer would not see pytest's own workers


@pytest.mark.parametrize(
    ("stage", "log", "status", "cause"),
    [
        ("memcheck", "========= ERROR SUMMARY: 10 errors", gpu_suite.REPORTED, "10 errors"),
        ("racecheck", "========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", 0, "1 hazard"),
        ("racecheck", OURS + HAZARDS(1), gpu_suite.REPORTED, "1 hazard"),
        ("racecheck", THEIRS + OURS + HAZARDS(2), gpu_suite.REPORTED, "2 hazards"),
        ("racecheck", THEIRS + FAILED + HAZARDS(1), gpu_suite.REPORTED, "exit status"),
        ("synccheck", "", 0, "the sanitizer gave no summary"),
        ("memcheck", CLEAN, 1, "exit status 1"),
        ("tests", "", 5, "no test was chosen"),
    ],
)
def test_any_report_or_failed_test_fails_the_suite(run, capsys, stage, log, status, cause):
    assert run("--stages", stage, log=log, status=status)[0] == 1
    assert f"{stage}: FAILED: {cause}" in capsys.readouterr().out


def test_a_race_within_cublas_is_shown_and_passes(run, capsys):
    assert run("--stages", "racecheck", log=THEIRS + HAZARDS(1), status=gpu_suite.REPORTED)[0] == 0
    assert THEIRS in capsys.readouterr().out


def test_what_is_missing_is_named_in_one_line(run, tmp_path):
    with pytest.raises(SystemExit, match=r"\Aerror: JAX finds no NVIDIA GPU.*\Z"):
        run(gpu=False)
    with pytest.raises(SystemExit, match=r"\Aerror: .*absent was not found.*\Z"):
        run("--sanitizer", str(tmp_path / "absent"))
    assert run("--stages", "tests", "--sanitizer", str(tmp_path / "absent"))[0] == 0


def test_no_file_that_launches_kernels_is_left_out():
    files = (gpu_suite.ROOT / "tests/pallas_kernels").glob("test_*.py")
    launching = {str(path.relative_to(gpu_suite.ROOT)) for path in files if "on_kernels" in path.read_text()}
    assert launching == set(gpu_suite.KERNEL_TESTS)


def test_the_planted_fault_is_one():
    with simt.interpret(), pytest.raises(Exception, match=r"[Rr]ace"):
        faulty_kernel.main()
