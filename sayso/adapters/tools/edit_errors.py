"""The errors for an edit whose old text is missing or not unique, with what is needed to fix it.

`text` is the file as the model sees it. It is empty if the model may not read the file.
"""

import difflib
import itertools
import re

from sayso.runtime.ports.tool import ToolError

MAX_NUMBERED = 10
MAX_QUOTED_CHARACTERS = 1500
# Looking for a similar line is slow, so only this much of a file is compared.
MAX_COMPARED_LINES, MAX_COMPARED_CHARACTERS = 5000, 160


def not_unique(name: str, old: str, text: str, count: int) -> ToolError:
    first_matches = itertools.islice(re.finditer(re.escape(old), text), MAX_NUMBERED)
    numbers = dict.fromkeys(str(text.count("\n", 0, match.start()) + 1) for match in first_matches)
    more = ", …" if count > MAX_NUMBERED else ""
    where = f" (line {', '.join(numbers)}{more})" if numbers else ""
    return ToolError(
        f"The old text occurs {count} times in {name}{where}, so nothing was changed. To change "
        "one, add the lines around it to old. To change all, set replace_all to true."
    )


def not_found(name: str, old: str, text: str) -> ToolError:
    problem = f"The old text occurs 0 times in {name}, so nothing was changed."
    lines, wanted = text.split("\n"), old.strip().split("\n")
    if (index := _most_similar(wanted[0], lines)) is None:
        return ToolError(f"{problem} Read the file, and copy the text exactly from it.")
    passage = "\n".join(lines[index : index + len(wanted)])[:MAX_QUOTED_CHARACTERS]
    return ToolError(
        f"{problem} Copy the text exactly, with its spaces. The most similar text is at line "
        f"{index + 1}:\n{passage}\n"
    )


def _most_similar(wanted: str, lines: list[str]) -> int | None:
    """Return the index of the line that is most like the wanted one, ignoring white space."""
    target, *candidates = (
        "".join(line[: MAX_COMPARED_CHARACTERS * 2].split())[:MAX_COMPARED_CHARACTERS]
        for line in (wanted, *lines)
    )
    if not target:
        return None
    if target in candidates:
        return candidates.index(target)
    close = difflib.get_close_matches(target, candidates[:MAX_COMPARED_LINES], n=1)
    return candidates.index(close[0]) if close else None
