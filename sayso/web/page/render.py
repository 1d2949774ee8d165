"""Renders records as HTML. These functions change no shared state, so they can run in a thread."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import orjson
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sayso.runtime.approvals import cards
from sayso.runtime.approvals.voters import may_decide, named_approvers
from sayso.runtime.core import call_words, clock, i18n, versions, views
from sayso.runtime.core.records import Run
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.states import WORKING, Status
from sayso.runtime.core.values import Json, Person, iso_time
from sayso.runtime.queries.turns import StoredTurn
from sayso.runtime.runs import results
from sayso.runtime.runs.decisions import MAX_REASON
from sayso.web.auth import PAGE_HEADER
from sayso.web.http import PICTURES
from sayso.web.page import folding, markdown, timeline

Fragments = dict[str, str]  # HTML elements by key, in display order.


def _label_cells(row: Markup, headings: Sequence[tuple[str, str]]) -> Markup:
    """Give a row's cells their headings as `data-label`, except the cell that identifies it."""
    labels = iter(["" if kind in ("main", "name") else text for text, kind in headings])

    def opening(_: re.Match[str]) -> str:
        return Markup('<td data-label="{}"').format(label) if (label := next(labels, "")) else "<td"

    return Markup(re.sub(r"<td\b", opening, row))  # In text, `<` is escaped already.


def _json(value: object) -> str:
    return orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()


def _tr(text: str, /, **values: object) -> Markup:
    return Markup.escape(i18n.look_up(text)).format(**values)


templates = Environment(
    loader=PackageLoader("sayso.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals.update(
    tr=_tr,
    zip=zip,
    now=clock.now,
    LANGUAGES=i18n.LANGUAGES,
    PAGE_HEADER=PAGE_HEADER,
    cards=cards,
    folding=folding,
    call_words=call_words,
    may_decide=may_decide,
    named_approvers=named_approvers,
    iso_time=iso_time,
    version_of=versions.of,
    MAX_REASON=MAX_REASON,
    PLAN_MARKS=results.PLAN_MARKS,
    PICTURES=PICTURES,
)
templates.filters.update(
    reveal_hidden=reveal_hidden, json=_json, translate=i18n.translate, label_cells=_label_cells
)


def fragment(kind: str, viewer: Person, **values: object) -> str:
    """Render the macro of `parts.html` that is called `kind`."""
    macro = getattr(templates.get_template("parts.html").module, kind)
    return str(macro(viewer, **values))


@dataclass(frozen=True, slots=True)
class RenderedTurn:
    """A turn's HTML above and below its answer. Only the answer is rendered again as it streams."""

    run: Run
    above: Fragments
    below: Fragments
    last_reply: str
    viewer: Person

    def fragments(self, draft: str = "", thinking: str = "") -> Fragments:
        """Return all of the turn's HTML, given the answer and the thinking streamed so far."""
        run, thoughts = self.run, {}
        if thinking := (run.thinking or thinking).strip():
            live = run.status in WORKING and not draft
            thoughts["thinking"] = fragment("thinking", self.viewer, text=thinking, live=live)
        text = (i18n.translate(run.answer) if run.graph == "compact" else run.answer) or draft
        if run.pause_reason == "user" and run.checkpoint:
            text = run.checkpoint.state.get("answer", "")  # The run paused just before ending.
        if run.status != Status.COMPLETED and text.strip() == self.last_reply:
            text = ""
        return self.above | thoughts | _markdown("answer", text) | self.below

    def view(self, fragments: Json) -> Json:
        return {"id": self.run.id, "status": self.run.status, "parts": list(fragments.items())}


def turn(stored: StoredTurn, viewer: Person) -> RenderedTurn:
    run = stored.run
    above = {"message": fragment("message", viewer, run=run)}
    for key, part in timeline.parts(stored).items():
        if part.kind == "markdown":
            above |= _markdown(key, part.values["text"])
        elif part.kind == "card":
            above[key] = fragment("card", viewer, in_groups=stored.viewers_groups, **part.values)
        else:
            above[key] = fragment(part.kind, viewer, **part.values)
    below = {
        f"steering-{number}": fragment("instruction", viewer, text=text, waiting=True)
        for number, text in enumerate(run.steering)
    }
    if run.files:  # Files go below the answer, so that the reader need not scroll back.
        below = {"files": fragment("sent", viewer, files=views.files(run))} | below
    below["state"] = fragment("state", viewer, run=run)
    return RenderedTurn(run, above, below, timeline.last_reply(stored), viewer)


def _markdown(key: str, text: str) -> Fragments:
    blocks = enumerate(markdown.blocks(text))
    return {f"{key}-{number}": f'<div class="prose">{html}</div>' for number, html in blocks}
