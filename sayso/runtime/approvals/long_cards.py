"""Renders a card that does not fit in one message as an excerpt and a file with the whole call.

The file is made from the stored decision whenever it is sent. It has no copy on the disk, so it is
masked, retained and erased exactly as the decision is.
"""

from sayso.runtime.approvals import cards
from sayso.runtime.core import call_words, diff_files
from sayso.runtime.core.i18n import tr, translate
from sayso.runtime.core.records import Decision
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.values import Address, join_paragraphs

# Beside a diff, a summary and arguments up to this length are shown whole, and are not in the file.
WHOLE_CALL_CHARACTERS = 800
LISTED_FILES, LISTED_ARGUMENTS, EXCERPT_LINES = 20, 6, 30
NAME_CHARACTERS = 60


def file_name(decision: Decision) -> str:
    return f"{decision.id[: cards.SHORT_ID]}.{'diff' if decision.diff else 'txt'}"


def file_text(decision: Decision) -> str:
    """Return everything that the excerpt may leave out, with hidden characters spelled out."""
    parts = []
    if _is_call_abridged(decision):
        parts.append(reveal_hidden(_summary(decision)))
        for name, value in cards.arguments_of(decision):
            # A value could imitate the next label, so each label says where its value ends.
            label = tr("{name} (lines: {count})", name=name, count=value.count("\n") + 1)
            parts.append(f"==== {' '.join(label.split())} ====\n{value}")
    if decision.diff:
        parts.append(reveal_hidden(decision.diff).rstrip("\n"))
    return join_paragraphs(*parts) + "\n"


def excerpt(decision: Decision, room: int, address: Address | None = None) -> str:
    """Return the card with about `room` characters of the call, and a pointer to the file."""
    summary, arguments, body = _summary(decision), cards.arguments_of(decision), []
    if _is_call_abridged(decision):
        room = room // 2 if decision.diff else room
        summary, listed = call_words.shorten(summary, room // 2), arguments[:LISTED_ARGUMENTS]
        each = room // max(len(listed), 1)
        body += [
            cards.argument(call_words.shorten(name, NAME_CHARACTERS), _start_and_end(value, each))
            for name, value in listed
        ]
        if more := len(arguments) - len(listed):
            body.append(tr("Further arguments: {count}", count=more))
    else:
        body += [cards.argument(name, value) for name, value in arguments]
    if decision.diff:
        body += [_file_list(decision.diff, room // 2), _start(decision.diff, room // 2)]
    name = cards.code_span(file_name(decision))
    warning, pointer = tr("This is only an excerpt."), tr("All of it is in {file}.", file=name)
    body.append(f"📎 **{warning}** {pointer}")
    return cards.frame(decision, summary, body, address)


def _summary(decision: Decision) -> str:
    return translate(call_words.summary_of(decision) or "")


def _is_call_abridged(decision: Decision) -> bool:
    return not decision.diff or cards.length_of_call(decision) > WHOLE_CALL_CHARACTERS


def _start_and_end(value: str, room: int) -> str:
    """Shorten an argument in its middle, because the end of a command matters as much."""
    if len(value) <= room:
        return value
    gap = tr("⟨{count} characters left out⟩", count=f"{len(value) - room // 2 * 2:,}")
    return f"{value[: room // 2]}\n{gap}\n{value[len(value) - room // 2 :]}"


def _file_list(diff: str, room: int) -> str:
    files = [file for file in diff_files.split(diff) if file.path]
    lines: list[str] = []
    for file in files[:LISTED_FILES]:
        line = f"- {cards.code_span(cards.short_path(file.path))}"
        if file.kinds:
            line += f" ({', '.join(map(translate, file.kinds))})"
        counts = f" +{file.added:,} \N{MINUS SIGN}{file.removed:,}"
        lines.append(line + counts if file.added or file.removed else line)
        if (room := room - len(lines[-1])) <= 0:
            break
    if more := len(files) - len(lines):
        lines.append(tr("- and {count} more", count=f"{more:,}"))
    return "\n".join(lines)


def _start(diff: str, room: int) -> str:
    lines = reveal_hidden(diff[: room + 1])[: room + 1].split("\n")
    if len(diff) > room:  # The last line was cut. Keep it only if little else would be shown.
        lines[-1:] = [] if len(lines[-1]) < room // 2 else [lines[-1] + "…"]
    return cards.diff_block("\n".join(lines[:EXCERPT_LINES]).rstrip("\n"))
