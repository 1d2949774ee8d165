"""The files that `init` writes."""

import io
import json
import os
import re
import tempfile
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from dotenv.parser import parse_stream

from sayso.config.json_schema import json_schema
from sayso.config.loader import read
from sayso.config.sources import COPY_SUFFIX

SCHEMA_FILE = "sayso.schema.json"
Tables = dict[str, dict[str, str | int]]

_HEAD = f"""\
#:schema ./{SCHEMA_FILE}
# Sayso's settings. "${{NAME}}" reads .env or the environment. After a change, run `sayso doctor`
# and restart.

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
        sections.append(f"[{name}]\n{keys}{_PEOPLE * name.startswith('channels.')}")
    return "\n".join(sections)


def dotenv_text(path: Path, values: Mapping[str, str]) -> str:
    """The file as it is, comments and all, but with these variables."""
    lines = parse_stream(io.StringIO(read(path) if path.exists() else ""))
    kept = "".join(one.original.string for one in lines if (one.key or "").upper() not in values)
    kept = kept or "# Sayso's secrets. Keep this file out of version control.\n"
    added = "".join(f"{name}={_quoted(value)}\n" for name, value in values.items())
    return kept.removesuffix("\n") + "\n" + added


def _quoted(value: str) -> str:
    if re.fullmatch(r"[\w.:/+=-]+", value):
        return value
    return "'" + re.sub(r"['\\]", r"\\\g<0>", value) + "'"


def put_schema(path: Path) -> None:
    """One that an earlier Sayso wrote is brought up to date. Any other file is left alone."""
    schema = json_schema()
    if not path.exists() or schema["description"].encode() in path.read_bytes():
        put(path, json.dumps(schema, indent=2) + "\n", mode=0o644)


def set_aside(path: Path) -> Path:
    """Copy it to a name that is free."""
    copy = path.with_name(path.name + COPY_SUFFIX)
    while copy.exists():
        copy = copy.with_name(copy.name + COPY_SUFFIX)
    copy.touch(mode=0o600)
    copy.write_bytes(path.read_bytes())
    return copy


def put(path: Path, text: str, *, mode: int) -> None:
    """All of it or none, and never more readable than `mode`."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".sayso-") as folder:
        with (fresh := Path(folder, "file")).open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        fresh.chmod(mode)
        fresh.replace(path)
