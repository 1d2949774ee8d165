"""Changes a text file while preserving its encoding, its line endings and the secrets in it.

A model sees the text decoded, with plain line feeds and with secrets masked. So the text that it
writes has to be converted back to the file's own form, and is refused if that cannot be done.
"""

import codecs
import operator
import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass

from sayso.adapters import documents
from sayso.adapters.tools.pagination import MORE
from sayso.runtime.core.secrets import MASK
from sayso.runtime.ports.tool import ToolError

Mask = Callable[[str], str]

# UTF-32's little-endian byte-order mark begins with UTF-16's, so it must be tested first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# Matches the declaration of a non-UTF encoding in XML, HTML, CSS or Python.
_DECLARES_LEGACY = re.compile(
    rb"(?:<\?xml[^>]* encoding=|<meta[^>]*charset=|^@charset |^#.*\bcoding[:=] ?)"
    rb"""["']?(?!utf|["'])""",
    re.IGNORECASE | re.MULTILINE,
)
_LONGEST_SECRET = 20_000
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


@dataclass(frozen=True, slots=True)
class TextFile:
    """A text file's decoded content, with what is needed to encode it in the same way."""

    name: str
    text: str = ""  # The text keeps the file's own line endings.
    encoding: str = "utf-8"
    mark: bytes = b""  # The byte-order mark.

    @classmethod
    def of(cls, name: str, data: bytes) -> "TextFile":
        """Decode a file. Raises `ToolError` unless encoding the text again gives the same bytes."""
        if documents.is_document(data):
            raise ToolError(f"{name} is a document, which text would destroy. Use another path.")
        text, encoding = documents.decode_with_encoding(data)
        if data.isascii() and _DECLARES_LEGACY.search(data[:1024]):
            encoding = "ascii"
        mark = next(filter(data.startswith, _MARKS), b"")
        file = cls(name, text, _MARKS.get(mark, encoding), mark)
        if "\0" in text or mark + text.encode(file.encoding, "replace") != data:
            raise ToolError(
                f"{name} is not text in a known encoding, so writing to it would damage it. "
                "Use another path."
            )
        return file

    def rewrite(self, content: str, mask: Mask) -> str:
        """Return the file's new text after `content` has replaced all of it."""
        if documents.without_note(self.text) == self.text:
            content = documents.without_note(content)
        if MORE.search(content) and not MORE.search(self.text):
            raise ToolError(
                "The content ends with read_file's note that there is more to read, so the rest "
                "of the text would be lost. Use edit_file, or write the whole text."
            )
        lines = _LINE.findall(content.removeprefix("\ufeff") if self.mark else content)
        old = _LINE.findall(self.text)
        if MASK in content and mask(self.text) != self.text:
            lines = self._unmask(lines, old, mask)
        return "".join(lines if "\r\n" in content else _with_line_ends(lines, old))

    def count(self, old: str, new: str, mask: Mask) -> int:
        """Return how many passages `edit` would replace.

        They are counted in the masked text, or a model could use the count to guess a secret.
        """
        shown = mask(self._text_for(old + new))
        return sum(part.count(old) for part in ([shown] if MASK in old else shown.split(MASK)))

    def edit(self, old: str, new: str, mask: Mask) -> str:
        """Return the file's new text after each occurrence of `old` has been replaced."""
        text = self._text_for(old + new)
        shown = mask(text)
        parts = [part.replace(old, new) for part in shown.split(MASK)]
        if MASK in old:
            if shown != text:
                return self.rewrite(shown.replace(old, new), mask)
            edited = text.replace(old, new)
        elif (shown != text and MASK in new) or (secrets := _masked_values(text, mask)) is None:
            return self.rewrite(MASK.join(parts), mask)
        else:
            edited = "".join(map(operator.add, parts, [*secrets, ""]))
        lines = _LINE.findall(edited)
        is_exact = "\r" in old + new
        return "".join(lines if is_exact else _with_line_ends(lines, _LINE.findall(self.text)))

    def _text_for(self, passages: str) -> str:
        """Return the text with plain line feeds, unless the passages hold a carriage return."""
        return self.text if "\r" in passages else self.text.replace("\r\n", "\n")

    def encode_text(self, text: str) -> bytes:
        """Encode text as the file is.

        A guessed legacy encoding allows only characters already there.
        """
        if not self.encoding.startswith("utf"):
            foreign = {c for c in set(text) - set(self.text) if not c.isascii()}
            if foreign:
                raise ToolError(
                    f"{self.name} is not UTF-8, and its encoding is not certain, so "
                    f"{''.join(sorted(foreign)[:10])!r} cannot be added safely. Keep to ASCII and "
                    "the characters that it has, or have the file converted to UTF-8 first."
                )
        return self.mark + text.encode(self.encoding)

    def _unmask(self, lines: list[str], old: list[str], mask: Mask) -> list[str]:
        """Restore each masked secret. The line that holds it must be otherwise unchanged."""
        real: dict[str, list[str]] = defaultdict(list)
        for line in map(_strip_line_end, old):
            if MASK in (shown := mask(line)):
                real[shown].append(line)
        wanted = Counter(_strip_line_end(line) for line in lines if MASK in line)
        for shown, count in wanted.items():
            if len(set(real[shown])) == 1:
                real[shown] = real[shown][:1] * count
            elif not real[shown] or _contexts(shown, lines) != _contexts(
                shown, list(map(mask, old))
            ):
                raise ToolError(
                    f"{self.name} holds a secret that you see as {MASK}, and this would overwrite "
                    f"it. Leave its line as it is, or use edit_file on a passage without {MASK}."
                )
        return [
            real[_strip_line_end(line)].pop(0) + line[len(_strip_line_end(line)) :]
            if MASK in line
            else line
            for line in lines
        ]


def _masked_values(text: str, mask: Mask) -> list[str] | None:
    """Return the text that each mask stands for, in order, or None if that cannot be told."""
    first, *following = mask(text).split(MASK)
    values, start = [], len(first)
    for part in following:
        end = text.find(part, start + 1)
        while 0 <= end < start + _LONGEST_SECRET and mask(text[start:end]) != MASK:
            end = text.find(part, end + 1)
        if not 0 <= end < start + _LONGEST_SECRET:
            return None
        values.append(text[start:end])
        start = end + len(part)
    return values if start == len(text) else None


def _contexts(shown: str, lines: list[str]) -> list[tuple[str, str]]:
    """Return the heading and the preceding line for each occurrence of a masked line.

    These distinguish lines that differ only in their secrets.
    """
    contexts, heading, above = [], "", ""
    for line in filter(str.strip, map(_strip_line_end, lines)):
        if line == shown:
            contexts.append((heading, above))
        heading = line if re.fullmatch(r"\s*\[.*\]\s*|.*[:{]\s*", line) else heading
        above = line
    return contexts


def _strip_line_end(line: str) -> str:
    return line[:-1].removesuffix("\r") if line.endswith("\n") else line


def _with_line_ends(lines: list[str], old: list[str]) -> list[str]:
    """Give unchanged lines their original endings, and new lines the file's usual ending."""
    windows = sum(line.endswith("\r\n") for line in old)
    if not windows:
        return lines
    usual = "\r\n" if 2 * windows >= sum(line.endswith("\n") for line in old) else "\n"
    plain, same = [line.replace("\r\n", "\n") for line in old], 0
    while same < min(len(lines), len(old)) and lines[-1 - same] == plain[-1 - same]:
        same += 1
    kept: dict[str, deque[str]] = defaultdict(deque)
    for key, line in zip(plain[: len(old) - same], old, strict=False):
        kept[key].append(line)
    return [
        kept[line].popleft() if kept[line] else line.replace("\n", usual)
        for line in lines[: len(lines) - same]
    ] + old[len(old) - same :]
