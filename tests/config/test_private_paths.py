"""Which files count as Sayso's own."""

import json
import sys
from pathlib import Path

import pytest

import sayso
from sayso import config
from sayso.wiring.private_paths import private_paths, read_only_paths


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_files_that_a_later_start_would_read_are_private_before_they_exist(folder):
    found = private_paths(config.load(None, {"SAYSO_DATA_DIR": "data"}))
    assert {folder / name for name in ("sayso.toml", ".env", ".env.draft", "data")} <= set(found)


def test_the_settings_and_the_files_that_they_name_are_private(folder):
    (etc := folder / "etc").mkdir()
    for name in ("a.toml.old", "a.toml.old.old", "notes.old", "tools.py", "git.env", "server.py"):
        (etc / name).touch()
    server = {"command": "python", "args": ["server.py"], "envFile": "git.env"}
    (etc / "mcp.json").write_text(json.dumps({"mcpServers": {"git": server}}))
    (etc / "a.toml").write_text('python_tools = ["tools.py"]\nmcp_file = "mcp.json"')
    settings = config.load(etc / "a.toml", {})
    names = "a.toml a.toml.old a.toml.old.old .env .env.draft tools.py mcp.json git.env".split()
    found = {path for path in private_paths(settings) if path.is_relative_to(folder)}
    assert found >= {folder / ".env", *(etc / n for n in names)}
    assert etc / "notes.old" not in found
    code = {Path(sayso.__file__).resolve().parent, Path(sys.prefix).resolve(), etc / "server.py"}
    assert code <= set(read_only_paths(settings))


def test_the_links_that_lead_to_a_private_path_are_private(folder):
    (folder / "real").mkdir()
    (folder / "real/settings").write_text('data_dir = "first/data"')
    for name, target in (("sayso.toml", "real/settings"), ("first", "second"), ("second", "real")):
        (folder / name).symlink_to(target)
    names = ("sayso.toml", "real/settings", "first", "second", "real/data")
    assert {folder / name for name in names} <= set(private_paths(config.load(None, {})))
