"""One `SKILL.md`, in the Agent Skills format: YAML between two `---` lines, then Markdown."""

import itertools
import json
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

MAX_BYTES, MAX_HEAD_CHARACTERS = 2**20, 16_000
MAX_DESCRIPTION = 1024  # The format's own limit. A longer one is cut.
_MANUAL = "disable-model-invocation"
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAME = re.compile(r"\w[\w .:-]{0,63}")
_PLAIN_VALUE = re.compile(r"^([\w-]+):[ \t]+([^\s\"'|>].*(?:\n[ \t]+\S.*)*)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    file: Path
    manual: bool = False  # Only a person may start it.


class Broken(Exception):
    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line}: {fault}")


def read(file: Path) -> tuple[Skill, str]:
    """The skill, and its instructions. Raises `Broken` and `OSError`."""
    head, instructions = _split(text_in(file))
    fields = _fields(head.replace("\xa0", " "))  # As pasted from a page.
    line, name = fields.get("name", (1, ""))
    if not _NAME.fullmatch(name := name or file.parent.name):
        raise Broken(line, "the name must be up to 64 letters, digits and hyphens")
    line, description = fields.get("description", (1, ""))
    if not description:
        raise Broken(line, "there is no description. Say what the skill does and when to use it")
    line, switch = fields.get(_MANUAL, (1, "false"))
    if (manual := _SWITCHES.get(switch.lower())) is None:
        raise Broken(line, f"{_MANUAL} must be true or false")
    return Skill(name, description[:MAX_DESCRIPTION], file, manual), instructions


def text_in(file: Path) -> str:
    with file.open("rb") as opened:
        data = opened.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Broken(1, f"the file is over {MAX_BYTES // 2**20} MB")
    try:
        return re.sub("\r\n?", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Broken(line, "it is not UTF-8 text") from None


def _split(text: str) -> tuple[str, str]:
    """The head keeps its place in the file, so that YAML's line numbers are the file's."""
    fences = list(itertools.islice(re.finditer(r"^---[^\S\n]*$", text, re.MULTILINE), 2))
    if not fences or text[: fences[0].start()].strip():
        raise Broken(1, "the file must start with a line of ---, then name and description")
    blank = "\n" * text.count("\n", 0, fences[0].start())
    if len(fences) < 2:
        raise Broken(len(blank) + 1, "this --- has no second one to close it")
    if len(head := blank + text[fences[0].end() : fences[1].start()]) > MAX_HEAD_CHARACTERS:
        raise Broken(1, f"the part between the --- is over {MAX_HEAD_CHARACTERS:,} characters")
    return head, text[fences[1].end() :].strip()


def _fields(head: str) -> dict[str, tuple[int, str]]:
    """The values of the keys that we use, with their lines."""
    try:
        root = _tree(head)
    except Broken as fault:  # People write `description: Use when: …`, which strict YAML refuses.
        try:
            root = _tree(_PLAIN_VALUE.sub(_quoted, head))
        except Broken:
            raise fault from None
    if not isinstance(root, yaml.MappingNode):
        raise Broken(2, "expected lines such as `name: …` and `description: …`")
    fields: dict[str, tuple[int, str]] = {}
    for key, value in root.value:
        name = key.value.lower().replace("_", "-") if isinstance(key, yaml.ScalarNode) else ""
        if name in ("name", "description", _MANUAL):
            line = key.start_mark.line + 1
            if name in fields:
                raise Broken(line, f"{name} is given twice. Keep one")
            if not isinstance(value, yaml.ScalarNode):
                raise Broken(line, f"the {name} must be text. Put it in quotes")
            fields[name] = line, " ".join(value.value.split())
    return fields


def _quoted(found: re.Match[str]) -> str:
    value = json.dumps(" ".join(found[2].split()), ensure_ascii=False)
    return f"{found[1]}: {value}" + "\n" * found[2].count("\n")


def _tree(head: str) -> yaml.Node | None:
    """Nodes and not values, so that nothing is converted, expanded or run."""
    try:
        root: yaml.Node | None = yaml.compose(head, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        unclosed = error.context_mark if "scanning" in (error.context or "") else None
        mark = unclosed or error.problem_mark
        fault = ", ".join(filter(None, (error.context, error.problem)))
        raise Broken(mark.line + 1 if mark else 1, f"it is not valid YAML: {fault}") from None
    except yaml.reader.ReaderError as error:
        line = head.count("\n", 0, error.position) + 1
        raise Broken(line, "it holds a control character") from None
    except RecursionError:
        raise Broken(1, "it is nested too deeply") from None
    return root
