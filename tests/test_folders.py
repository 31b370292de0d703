from pathlib import Path

import pytest

from ds4jax.folders import cache_folder, state_folder

pytestmark = pytest.mark.parametrize(
    ("folder", "variable", "usual"),
    [(cache_folder, "XDG_CACHE_HOME", ".cache"), (state_folder, "XDG_STATE_HOME", ".local/state")],
)


def test_only_an_absolute_setting_counts(monkeypatch, folder, variable, usual):
    monkeypatch.setenv("HOME", "/home/a")
    for setting, base in (("/data", "/data"), ("", f"/home/a/{usual}"), ("data", f"/home/a/{usual}")):
        monkeypatch.setenv(variable, setting)
        assert folder() == Path(base, "ds4jax")


def test_a_user_with_no_home_has_none(monkeypatch, folder, variable, usual):
    monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("os.path.expanduser", lambda path: path)
    with pytest.raises(OSError, match=variable):
        folder()
