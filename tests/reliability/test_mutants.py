"""`mutation` takes minutes, so the suite only checks that its faults keep up with the kernels."""

import ast

from pallas_kernels.matmul.decoders import DECODERS
from tests.reliability.mutants import KERNELS, OFF_BY_ONE, missing_waits


def test_every_fault_applies_and_has_tests():
    for mutant in OFF_BY_ONE + missing_waits():
        source = (KERNELS / mutant.file).read_text()
        assert ast.dump(ast.parse(mutant.planted())) != ast.dump(ast.parse(source)), mutant.name
        assert (KERNELS.parent / f"tests/pallas_kernels/test_{mutant.tests.split()[0]}.py").is_file()


def test_every_kernel_file_and_decoder_has_a_fault():
    sources = {path.relative_to(KERNELS).as_posix(): path.read_text() for path in KERNELS.glob("*/*.py")}
    calls = "simt.kernel(", "simt.Job(", "simt.load(", "simt.store("
    kernels = {file for file, text in sources.items() if file.endswith("gpu.py") or any(x in text for x in calls)}
    assert kernels and kernels <= {mutant.file for mutant in OFF_BY_ONE}
    assert set(DECODERS) == {p.name.split(":")[0] for p in OFF_BY_ONE if p.file.endswith("decoders.py")}
