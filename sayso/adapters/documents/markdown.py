"""Writes anydoc's document model as Markdown for a language model.

anydoc's own Markdown escapes punctuation, which would hide a secret such as `a*b` from masking. It
also leaves merged cells blank, and drops pictures without a trace.
"""

from collections.abc import Iterable, Iterator

import anydoc

_ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
_ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}


class MarkdownWriter:
    def __init__(self, data: bytes, kind: anydoc.Format) -> None:
        # Unlike `to_markdown`, this function has no option that sends a file to a hosted service.
        self.document = anydoc.to_document(data, kind)
        self._notes = {note.id: number for number, note in enumerate(self.document.notes, 1)}
        self._sheets = kind in ("xlsx", "ods")

    def text(self) -> str:
        notes = (f"[^{self._notes[n.id]}]: {self._blocks(n.blocks)}" for n in self.document.notes)
        return "\n\n".join([self._blocks(self.document.blocks), *notes]).strip()

    def cells(self, table: anydoc.Table) -> list[list[str]]:
        """The text of each cell. A merged cell is repeated in every position that it covers."""
        rows: list[list[str]] = []
        for slots in table.grid:
            rows.append(row := [])
            for slot in slots:
                if slot.cell:
                    row.append(self._blocks(slot.cell.blocks))
                else:
                    row.append(rows[slot.origin_row or 0][slot.origin_col or 0])
        return rows

    def _blocks(self, blocks: Iterable[anydoc.Block], between: str = "\n\n") -> str:
        return between.join(filter(str.strip, map(self._block, blocks)))

    def _block(self, block: anydoc.Block) -> str:
        match block.kind:
            case "paragraph":
                return self._inlines(block.content).strip()
            case "heading" if title := " ".join(self._inlines(block.content).split()):
                return (
                    f"[Sheet: {title}]" if self._sheets else f"{'#' * (block.level or 1)} {title}"
                )
            case "list" if block.list:
                return "\n".join(self._items(block.list))
            case "table" if block.table and block.table.kind == "layout":
                cells = (slot.cell for row in block.table.grid for slot in row if slot.cell)
                return self._blocks(inner for cell in cells for inner in cell.blocks)
            case "table" if block.table:
                return "\n".join(table_lines(self.cells(block.table)))
            case "block_quote" if quoted := self._blocks(block.blocks or (), "\n"):
                return "> " + quoted.replace("\n", "\n> ")
            case "code_block":
                return f"```{block.lang or ''}\n{(block.text or '').rstrip()}\n```"
            case "math":
                return f"$${block.text}$$"
        return ""

    def _items(self, items: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(items.items, items.start):
            label = item.marker_label or _label(items.marker, number)
            yield f"{label} " + self._blocks(item.blocks, "\n").replace("\n", "\n   ")

    def _inlines(self, inlines: list[anydoc.Inline] | None) -> str:
        return "".join(map(self._inline, inlines or ()))

    def _inline(self, inline: anydoc.Inline) -> str:
        match inline.kind:
            case "text":
                struck = inline.style and inline.style.strike
                return f"~~{inline.text}~~" if struck else inline.text or ""
            case "link":
                text, target = self._inlines(inline.content), inline.target
                return link(text, target.value) if target and target.kind != "anchor" else text
            case "image":
                return picture(inline.alt)
            case "note_ref":
                return f"[^{self._notes.get(inline.note_id or '', '?')}]"
            case "line_break":
                return "\n"
            case "math":
                return f"${inline.text}$"
            case "checkbox":
                return "☒ " if inline.checked else "☐ "
        return ""


def table_lines(rows: Iterable[list[str]]) -> Iterator[str]:
    """One line for each row that holds anything. Empty cells at the end of a row are dropped."""
    for row in rows:
        cells = [" ".join(cell.split()).replace("|", "\\|") for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield f"| {' | '.join(cells)} |"


def link(text: str, address: str) -> str:
    return text if text.strip() == address.removeprefix("mailto:") else f"[{text}]({address})"


def picture(description: str | None) -> str:
    description = " ".join((description or "").split())
    return f"[Picture left out: {description}]" if description else "[Picture left out]"


def _label(marker: str, number: int) -> str:
    label = str(number)
    if marker == "bullet":
        return "-"
    if marker.endswith("alpha") and number > 0:
        label = chr(ord("a") + (number - 1) % 26) * ((number + 25) // 26)
    elif marker.endswith("roman") and number > 0:
        label = ""
        for letters, value in _ROMAN.items():
            count, number = divmod(number, value)
            label += letters * count
    return f"{label.upper() if marker.startswith('upper') else label}."
