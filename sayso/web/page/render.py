"""Records as HTML. These functions touch nothing shared, so they can run in a thread."""

import re
from dataclasses import dataclass
from itertools import groupby

import orjson
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from sayso.runtime.approvals import cards
from sayso.runtime.approvals.voters import may_decide
from sayso.runtime.core import clock, i18n, views
from sayso.runtime.core.records import Run
from sayso.runtime.core.safe_text import revealed
from sayso.runtime.core.states import WORKING, Status
from sayso.runtime.core.values import Json, Person, moment
from sayso.runtime.queries.turns import StoredTurn
from sayso.runtime.runs import plans
from sayso.runtime.runs.decisions import MAX_REASON
from sayso.web.auth import PAGE_HEADER
from sayso.web.http import PICTURES
from sayso.web.page import markdown, timeline

Fragments = dict[str, str]  # By key, in order. Each is one element.


def _marked(diff: str) -> list[tuple[str, str]]:
    """Each stretch of a diff's lines of one kind, with the name of that kind."""
    kinds = {"+": "added", "-": "removed", "@": "place"}
    diff = re.sub(r"\A--- .*\n\+\+\+ .*\n", "", diff)  # The card names the file already.
    stretches = groupby(diff.rstrip("\n").split("\n"), lambda line: kinds.get(line[:1], "same"))
    return [(kind, "\n".join(lines)) for kind, lines in stretches]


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
    marked=_marked,
    may_decide=may_decide,
    moment=moment,
    MAX_REASON=MAX_REASON,
    MARKS=plans.MARKS,
    PICTURES=PICTURES,
)
templates.filters.update(revealed=revealed, json=_json, translate=i18n.translate)


def fragment(kind: str, viewer: Person, **values: object) -> str:
    macro = getattr(templates.get_template("parts.html").module, kind)
    return str(macro(viewer, **values))


@dataclass(frozen=True, slots=True)
class DrawnTurn:
    """A turn around its answer, which alone is drawn again while it streams."""

    run: Run
    above: Fragments
    below: Fragments
    last_said: str
    viewer: Person

    def fragments(self, draft: str = "", thinking: str = "") -> Fragments:
        run, thoughts = self.run, {}
        if thinking := (run.thinking or thinking).strip():
            live = run.status in WORKING and not draft
            thoughts["thinking"] = fragment("thinking", self.viewer, text=thinking, live=live)
        text = (i18n.translate(run.answer) if run.graph == "compact" else run.answer) or draft
        if run.pause_reason == "user" and run.checkpoint:
            text = run.checkpoint.state.get("answer", "")  # Paused with the answer in hand.
        if run.status != Status.COMPLETED and text.strip() == self.last_said:
            text = ""
        return self.above | thoughts | _markdown("answer", text) | self.below

    def view(self, fragments: Json) -> Json:
        return {"id": self.run.id, "status": self.run.status, "parts": list(fragments.items())}


def turn(stored: StoredTurn, viewer: Person) -> DrawnTurn:
    run = stored.run
    above = {"message": fragment("message", viewer, run=run)}
    for key, part in timeline.parts(stored).items():
        if part.kind == "markdown":
            above |= _markdown(key, part.values["text"])
        else:
            above[key] = fragment(part.kind, viewer, **part.values)
    below = {
        f"steering-{number}": fragment("instruction", viewer, text=text, waiting=True)
        for number, text in enumerate(run.steering)
    }
    if run.files:  # Below the answer, where they are found without scrolling back.
        below = {"files": fragment("sent", viewer, files=views.files(run))} | below
    below["state"] = fragment("state", viewer, run=run)
    return DrawnTurn(run, above, below, timeline.last_said(stored), viewer)


def _markdown(key: str, text: str) -> Fragments:
    blocks = enumerate(markdown.blocks(text))
    return {f"{key}-{number}": f'<div class="prose">{html}</div>' for number, html in blocks}
