import pytest

from pallas_kernels.binaries import launching


@pytest.fixture
def monkeypatch(monkeypatch):
    """Other processes build a GPU's kernels, and would not see a patch. So Pallas lowers these tests' kernels here."""
    monkeypatch.setattr(launching, "works", lambda: False)
    return monkeypatch
