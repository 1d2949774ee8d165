"""Show a form as a Slack modal, and read what a person typed into it."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from sayso.channels.port import ChannelError, Form, FormField, FormLimits, FormResult
from sayso.channels.slack.api import Api
from sayso.channels.slack.blocks import SECTION_CHARACTERS
from sayso.runtime.core.call_words import shorten
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.values import Json

LIMITS = FormLimits(fields=99, characters=3000)  # A modal has 100 blocks, and one is for an error.
TITLE_CHARACTERS, LABEL_CHARACTERS = 24, 2000
OPEN_SECONDS = 1.5  # A click must be acknowledged, and its trigger used, within three seconds.
PROBLEM = "problem"  # The id of the block that says why a slow form was refused.


async def show(api: Api, trigger: str, form: Form) -> None:
    view = {
        "type": "modal",
        "callback_id": "form",
        "private_metadata": form.data,
        "title": _plain(form.title, TITLE_CHARACTERS),
        "submit": _plain(form.submit, TITLE_CHARACTERS),
        "blocks": [_section(form.note)] * bool(form.note) + [*map(_input, form.fields)],
    }
    try:
        async with asyncio.timeout(OPEN_SECONDS):
            await api.call("views.open", trigger_id=trigger, view=view)
    except TimeoutError:
        raise ChannelError("Slack did not open the form in time") from None


def texts_in(view: Json) -> dict[str, str]:
    return {key: block["text"].get("value") or "" for key, block in view["state"]["values"].items()}


def acknowledgement(view: Json, result: FormResult) -> Json:
    """Return the response that closes a submitted form, or shows its result in it."""
    if result.ok:
        return (
            {"response_action": "update", "view": _message(view, result.line)}
            if result.line
            else {}
        )
    keys = [block["block_id"] for block in view["blocks"] if block["type"] == "input"]
    at_fault = result.key if result.key in keys else keys[0]
    return {"response_action": "errors", "errors": {at_fault: result.line}}


def waiting(view: Json) -> Json:
    return _message(view, tr("Working…"))


async def show_late_result(api: Api, view: Json, submitted: Awaitable[FormResult]) -> None:
    """Replace `waiting` with the result. A refused form comes back with what was typed into it."""
    with suppress(Exception):  # The person may have closed it. The relay reports other failures.
        result = await submitted
        shown = _message(view, result.line or tr("Done."))
        if not result.ok:
            texts = texts_in(view)
            blocks = [_refilled(b, texts) for b in view["blocks"] if b.get("block_id") != PROBLEM]
            shown |= {name: view[name] for name in ("callback_id", "private_metadata", "submit")}
            shown["blocks"] = [_section(result.line) | {"block_id": PROBLEM}, *blocks]
        await api.call("views.update", view_id=view["id"], view=shown)


def _refilled(block: Json, texts: dict[str, str]) -> Json:
    if block["type"] != "input":
        return block
    return block | {"element": _text_box(texts[block["block_id"]])}


def _message(view: Json, line: str) -> Json:
    return {"type": "modal", "title": view["title"], "blocks": [_section(line)]}


def _input(field: FormField) -> Json:
    block = {
        "type": "input",
        "block_id": field.key,
        "optional": True,
        "label": _plain(field.label, LABEL_CHARACTERS),
        "element": _text_box(field.text),
    }
    return block | ({"hint": _plain(field.hint, LABEL_CHARACTERS)} if field.hint else {})


def _text_box(text: str) -> Json:
    box = {"type": "plain_text_input", "action_id": "text", "multiline": True}
    return box | ({"initial_value": text} if text else {})


def _section(text: str) -> Json:
    return {"type": "section", "text": _plain(text, SECTION_CHARACTERS)}


def _plain(text: str, limit: int) -> Json:
    return {"type": "plain_text", "text": shorten(text, limit), "emoji": False}
