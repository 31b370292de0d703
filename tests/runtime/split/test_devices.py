import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("chosen", ["not TestFurther", "TestFurther"])
def test_on_four_devices(tmp_path, chosen):
    """The number of devices is fixed when JAX starts, so these cases have a process of their own."""
    command = [sys.executable, "-m", "pytest", "-o", "addopts=--import-mode=importlib", "-k", chosen]
    command += [f"--basetemp={tmp_path / 'base'}", f"--programs={os.environ['JAX_COMPILATION_CACHE_DIR']}"]
    settings = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    cases = Path(__file__).with_name("on_four_devices.py")
    result = subprocess.run([*command, cases], env=settings, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
