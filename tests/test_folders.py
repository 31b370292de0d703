import os
from pathlib import Path

import pytest

from ds4jax.folders import cache_folder, state_folder, trim

each_folder = pytest.mark.parametrize(
    ("folder", "variable", "usual"),
    [(cache_folder, "XDG_CACHE_HOME", ".cache"), (state_folder, "XDG_STATE_HOME", ".local/state")],
)


@each_folder
def test_only_an_absolute_setting_counts(monkeypatch, folder, variable, usual):
    monkeypatch.setenv("HOME", "/home/a")
    for setting, base in (("/data", "/data"), ("", f"/home/a/{usual}"), ("data", f"/home/a/{usual}")):
        monkeypatch.setenv(variable, setting)
        assert folder() == Path(base, "ds4jax")


@each_folder
def test_a_user_with_no_home_has_none(monkeypatch, folder, variable, usual):
    monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("os.path.expanduser", lambda path: path)
    with pytest.raises(OSError, match=variable):
        folder()


def test_trim_deletes_what_was_used_longest_ago(tmp_path):
    (tmp_path / "inner").mkdir()
    for name, times in {"old": (1, 2), "inner/read": (9, 1), "inner/older": (1, 1), "written": (1, 8)}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, times)
    trim(tmp_path, 29)
    assert {path.name for path in tmp_path.rglob("*")} == {"inner", "read", "written"}
