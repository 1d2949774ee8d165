"""Parses a `SKILL.md` in the Agent Skills format: YAML front matter, then Markdown."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

MAX_BYTES, MAX_HEAD_CHARACTERS = 2**20, 16_000
MAX_DESCRIPTION = 1024  # The format's own limit. A longer description is truncated.
_MANUAL = "disable-model-invocation"
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAME = re.compile(r"\w[\w .:-]{0,63}")
_PLAIN_VALUE = re.compile(r"^([\w-]+):[ \t]+([^\s\"'|>].*(?:\n[ \t]+\S.*)*)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    file: Path
    manual: bool = False  # Only a person may start a manual skill.


class InvalidSkill(Exception):
    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line}: {fault}")


def read(file: Path) -> tuple[Skill, str]:
    """Return the skill and its instructions. Raises `InvalidSkill` or `OSError`."""
    front_matter, instructions = _split(read_text(file))
    # Text pasted from a web page may have non-breaking spaces.
    fields = _fields(front_matter.replace("\xa0", " "))
    line, name = fields.get("name", (1, ""))
    if not _NAME.fullmatch(name := name or file.parent.name):
        raise InvalidSkill(line, "the name must be up to 64 letters, digits and hyphens")
    line, description = fields.get("description", (1, ""))
    if not description:
        raise InvalidSkill(
            line, "there is no description. Say what the skill does and when to use it"
        )
    line, switch = fields.get(_MANUAL, (1, "false"))
    if (manual := _SWITCHES.get(switch.lower())) is None:
        raise InvalidSkill(line, f"{_MANUAL} must be true or false")
    return Skill(name, description[:MAX_DESCRIPTION], file, manual), instructions


def read_text(file: Path) -> str:
    with file.open("rb") as opened:
        data = opened.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise InvalidSkill(1, f"the file is over {MAX_BYTES // 2**20} MB")
    try:
        return re.sub("\r\n?", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidSkill(line, "it is not UTF-8 text") from None


def _split(text: str) -> tuple[str, str]:
    """Split a file into its front matter and its instructions.

    The front matter is padded with blank lines, so that YAML's line numbers match the file's.
    """
    fences = list(itertools.islice(re.finditer(r"^---[^\S\n]*$", text, re.MULTILINE), 2))
    if not fences or text[: fences[0].start()].strip():
        raise InvalidSkill(1, "the file must start with a line of ---, then name and description")
    blank = "\n" * text.count("\n", 0, fences[0].start())
    if len(fences) < 2:
        raise InvalidSkill(len(blank) + 1, "this --- has no second one to close it")
    if len(front_matter := blank + text[fences[0].end() : fences[1].start()]) > MAX_HEAD_CHARACTERS:
        raise InvalidSkill(
            1, f"the part between the --- is over {MAX_HEAD_CHARACTERS:,} characters"
        )
    return front_matter, text[fences[1].end() :].strip()


def _fields(front_matter: str) -> dict[str, tuple[int, str]]:
    """Return the line number and the value of each front matter key that Sayso uses."""
    try:
        root = _compose(front_matter)
    except (
        InvalidSkill
    ) as fault:  # People write `description: Use when: …`, which strict YAML refuses.
        try:
            root = _compose(_PLAIN_VALUE.sub(_quote_value, front_matter))
        except InvalidSkill:
            raise fault from None
    if not isinstance(root, yaml.MappingNode):
        raise InvalidSkill(2, "expected lines such as `name: …` and `description: …`")
    fields: dict[str, tuple[int, str]] = {}
    for key, value in root.value:
        name = key.value.lower().replace("_", "-") if isinstance(key, yaml.ScalarNode) else ""
        if name in ("name", "description", _MANUAL):
            line = key.start_mark.line + 1
            if name in fields:
                raise InvalidSkill(line, f"{name} is given twice. Keep one")
            if not isinstance(value, yaml.ScalarNode):
                raise InvalidSkill(line, f"the {name} must be text. Put it in quotes")
            fields[name] = line, " ".join(value.value.split())
    return fields


def _quote_value(found: re.Match[str]) -> str:
    value = json.dumps(" ".join(found[2].split()), ensure_ascii=False)
    return f"{found[1]}: {value}" + "\n" * found[2].count("\n")


def _compose(front_matter: str) -> yaml.Node | None:
    """Parse YAML into nodes rather than values, so that nothing is converted, expanded or run."""
    try:
        root: yaml.Node | None = yaml.compose(front_matter, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        unclosed = error.context_mark if "scanning" in (error.context or "") else None
        mark = unclosed or error.problem_mark
        fault = ", ".join(filter(None, (error.context, error.problem)))
        raise InvalidSkill(mark.line + 1 if mark else 1, f"it is not valid YAML: {fault}") from None
    except yaml.reader.ReaderError as error:
        line = front_matter.count("\n", 0, error.position) + 1
        raise InvalidSkill(line, "it holds a control character") from None
    except RecursionError:
        raise InvalidSkill(1, "it is nested too deeply") from None
    return root
