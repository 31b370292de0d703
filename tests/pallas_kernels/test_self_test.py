import contextlib
from types import SimpleNamespace

import jax
import pytest

from converters import Ds4jaxError
from ds4jax.runtime import self_test
from pallas_kernels import KERNELS, simt
from pallas_kernels.mailbox import gpu
from tests.kernel_cases import ON_GPU, slow


def compare(monkeypatch, kernel, tokens):
    """Each test has a count of its own, since traces are kept."""
    monkeypatch.setattr(self_test, "TOKENS", (tokens,))
    with contextlib.nullcontext() if ON_GPU else simt.interpret():
        return self_test.compare_kernel(kernel, jax.devices()[0])


@pytest.mark.parametrize("kernel", ["mailbox", *slow(*sorted({*KERNELS} - {"mailbox"}))])
def test_every_kernel_passes(monkeypatch, kernel):
    monkeypatch.setattr(self_test, "masked_gpu", SimpleNamespace(MIN_TOKENS=9))
    assert "of its reference at 2" in compare(monkeypatch, kernel, 2)


def test_a_wrong_report_is_found(monkeypatch):
    post = gpu.post
    monkeypatch.setattr(gpu, "post", lambda address, step, report, width: post(address, step, report[1:], width))
    with pytest.raises(Ds4jaxError, match=r"mailbox \(post\) differs"):
        compare(monkeypatch, "mailbox", 3)


def test_wrong_masks_are_found(monkeypatch):
    def receive(*operands, right=gpu.receive):
        masks, *flags = right(*operands)
        return masks[::-1], *flags

    monkeypatch.setattr(gpu, "receive", receive)
    with pytest.raises(Ds4jaxError, match=r"mailbox \(receive\) differs"):
        compare(monkeypatch, "mailbox", 4)
