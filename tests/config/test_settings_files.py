"""The example settings and the JSON Schema in config/ keep up with the code."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft7Validator

from sayso.config import Settings, load
from sayso.config.json_schema import json_schema

CONFIG = Path(__file__).parents[2] / "config"
EXAMPLE = (CONFIG / "sayso.example.toml").read_text()
WHOLE_EXAMPLE = re.sub("(?m)^# ", "", EXAMPLE)
SCHEMA = json_schema()


def faults(text):
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(tomllib.loads(text))]


@pytest.mark.parametrize("text", [EXAMPLE, WHOLE_EXAMPLE], ids=["as it is", "commented parts too"])
def test_the_example_loads(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("tools", "ops", "site", "handbook"):
        Path(folder).mkdir()
    Path("mcp.json").write_text('{"mcpServers": {"notes": {"command": "notes"}}}')
    Path("sayso.toml").write_text(text)
    used = re.findall(r"(?m)^[^#\n]*\$\{(\w+)\}", text)
    assert load(None, dict.fromkeys(used, "a-long-enough-secret")).guard
    assert faults(text) == []


def test_the_example_shows_every_part():
    assert tomllib.loads(WHOLE_EXAMPLE).keys() == Settings.model_fields.keys()


def test_the_committed_schema_is_current():
    Draft7Validator.check_schema(SCHEMA)
    committed = json.loads((CONFIG / "sayso.schema.json").read_text())
    assert committed == SCHEMA, "Run: sayso schema > config/sayso.schema.json"


def test_every_key_is_described():
    bare = [
        f"{name}.{key}"
        for name, table in {"Settings": SCHEMA, **SCHEMA["definitions"]}.items()
        for key, value in table["properties"].items()
        if not value.get("description")
    ]
    assert bare == [], "Add them to sayso/config/descriptions.toml, or to the field in its spec.py"


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        ('server.port = "${PORT}"', True),
        ('limits = { retention = "off", daily_cost_per_user = false }', True),
        ("models.default.thinking = false", True),
        ('mcp.a = { command = "a", args = ["--port", 80] }', True),
        ('channels.a = { type = "pigeon", room = "b" }', True),
        ('channels.telegram.room = "b"', False),
        ("server.prot = 1", False),
        ("server.port = 70000", False),
        ("approvals.timeout = 60", False),
        ('approvals.timeout = "soon"', False),
        ('guard = [{ tool = "shell", action = "permit" }]', False),
        ('guard = [{ tool = "shell" }]', False),
    ],
)
def test_the_schema_judges_values_as_they_are_typed(text, valid):
    assert (faults(text) == []) is valid
