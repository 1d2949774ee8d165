"""Compose and write the files of `sayso init`."""

import json
import os
import re
import tempfile
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from sayso.config import env_file
from sayso.config.json_schema import json_schema
from sayso.config.loader import read
from sayso.config.schema import COPY_SUFFIX

SCHEMA_FILE = "sayso.schema.json"
Tables = dict[str, dict[str, str | int | list[str]]]

_HEAD = f"""\
#:schema ./{SCHEMA_FILE}
# Sayso's settings. "${{NAME}}" reads .env or the environment. After a change, run `sayso doctor`
# and `sayso reload`.

# data_dir = "data"             # Default: your user's data folder.
# timezone = "Europe/Berlin"    # For schedules. Default: this machine's.
# skills_dir = "skills"         # A folder of skills, each with a SKILL.md.
"""
_PEOPLE = """\
# admins = ["ID"]               # May chat and approve. Default: whoever sends the printed code.
# allow = ["ID"]                # May chat; "*" is anyone. /whoami shows a person's id.
"""


def settings_text(tables: Tables) -> str:
    more = (files(__package__) / "more.toml").read_text("utf-8")
    return "\n".join([_HEAD, tables_text(tables), more])


def tables_text(tables: Tables) -> str:
    sections = []
    for name, table in tables.items():
        keys = "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())
        hints = _PEOPLE if name.startswith("channels.") else ""
        sections.append(f"[{name}]\n{keys}{hints}")
    return "\n".join(sections)


def dotenv_text(path: Path, values: Mapping[str, str]) -> str:
    """The text of a `.env` file with these variables set. Its other lines are kept."""
    kept = env_file.without_variables(read(path) if path.exists() else "", values)
    kept = kept or "# Sayso's secrets. Keep this file out of version control.\n"
    added = "".join(f"{name}={_quoted(value)}\n" for name, value in values.items())
    return kept.removesuffix("\n") + "\n" + added


def _quoted(value: str) -> str:
    if re.fullmatch(r"[\w.:/+=-]+", value):
        return value
    return "'" + re.sub(r"['\\]", r"\\\g<0>", value) + "'"


def write_schema(path: Path) -> None:
    """Write the JSON Schema. An existing file is replaced only if Sayso wrote it."""
    schema = json_schema()
    if not path.exists() or schema["description"].encode() in path.read_bytes():
        write_file(path, json.dumps(schema, indent=2) + "\n", mode=0o644)


def keep_copy(path: Path) -> Path:
    """Copy a file to an unused name, and return that path."""
    copy = path.with_name(path.name + COPY_SUFFIX)
    while copy.exists():
        copy = copy.with_name(copy.name + COPY_SUFFIX)
    copy.touch(mode=0o600)
    copy.write_bytes(path.read_bytes())
    return copy


def write_file(path: Path, text: str, *, mode: int) -> None:
    """Write a file atomically. It is never more readable than `mode`, even while it is written."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".sayso-") as folder:
        with (fresh := Path(folder, "file")).open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        fresh.chmod(mode)
        fresh.replace(path)
