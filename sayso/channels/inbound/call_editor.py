"""Lets an approver edit a request's call in a chat: in a form, in a reply, or with `/edit`.

The Edit button opens a form if the channel has forms and the call fits in one. Otherwise it posts a
prompt, and a reply to that prompt is read as an `/edit` command. A form and a prompt both carry
their request's id, so nothing is stored for them, and they still work after a restart.
"""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from sayso.channels import commands
from sayso.channels.commands import votes
from sayso.channels.commands.command import Command
from sayso.channels.inbound import typed_edits
from sayso.channels.markup.layout import utf16_length
from sayso.channels.port import (
    Channel,
    ChannelError,
    Click,
    FilledForm,
    Form,
    FormField,
    FormLimits,
    FormResult,
    Incoming,
)
from sayso.runtime.approvals import cards, edit_fields
from sayso.runtime.approvals.edit_fields import EditField
from sayso.runtime.chats import inbox
from sayso.runtime.core.call_words import shorten
from sayso.runtime.core.errors import Conflict, Invalid, Refused, RowLocked
from sayso.runtime.core.i18n import Text, tr, translate
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.core.values import Address, Json, Person, digest, fix_surrogates, join_paragraphs
from sayso.runtime.engine import Engine
from sayso.runtime.execution import call_edits
from sayso.runtime.execution.call_edits import Editable
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

# A prompt must be one message on any platform, because only its first line has the request's id.
PROMPT_CHARACTERS, NAMES_CHARACTERS = 800, 300
_ID = rf"[0-9a-f]{{{cards.SHORT_ID},24}}"
_PROMPT = re.compile(rf"✏[^\n·]{{1,30}}· `?({_ID})\b")
_LEADING_ID = re.compile(rf"`?({_ID})`?(?:[\s,:，：]+|$)", re.IGNORECASE)


def as_edit_command(incoming: Incoming) -> Incoming | None:
    """Return the message as an `/edit` command, if it is one or if it replies to a prompt."""
    name, reply = commands.command_name(incoming), incoming.reply_to
    prompt = _PROMPT.match(reply.text) if reply and reply.ours else None
    if name != "edit" and (prompt is None or name in commands.MENU):
        return None
    typed = fix_surrogates(incoming.text).strip()
    if name == "edit":
        typed = "".join(typed.split(maxsplit=1)[1:])
    if prompt and not (name == "edit" and _LEADING_ID.match(typed)):
        typed = f"{prompt[1]} {typed}"
    return replace(incoming, text=f"/edit {typed}".strip())


class CallEditor:
    def __init__(self, engine: Engine, channel: Channel) -> None:
        self._engine, self._channel = engine, channel

    async def begin(self, editor: Person, target: str, click: Click) -> str:
        """Answer a press of Edit. `target` is the request's id, and the number of its card."""
        decision_id, _, copy = target.partition(":")
        request, limits = await self._engine.open_for_edit(decision_id, editor), self._limits
        if limits and click.open_form and (form := _form(request, limits)):
            try:
                await click.open_form(form)
            except ChannelError as error:
                log.warning("%s: a form could not be opened: %s", self._channel.name, error)
            else:
                return ""
        chat = {str(n): address for n, address in enumerate(request.decision.cards)}.get(copy)
        if chat is None or chat.channel != self._channel.name:
            raise Conflict("No such request is open here.")
        await self._engine.write(partial(self._post_prompt, request, chat))
        return tr("My next message says how to edit it.")

    async def take_form(self, editor: Person, form: FilledForm) -> FormResult:
        """Replace the request that a submitted form is about."""
        remark = ""

        def arguments(request: Editable) -> Json:
            nonlocal remark
            texts, remark = _straightened(request, self._texts_in(form, request))
            return request.with_texts(texts)

        try:
            await self._engine.edit(form.data, editor, arguments)
        except (Refused, RowLocked) as refusal:
            field = refusal.field if isinstance(refusal, Refused) else None
            return FormResult(False, _explain(refusal), field and _key(field))
        return FormResult(True, remark and f"{_replaced()} {remark}")

    async def take_command(self, read_command: Callable[[Tx], Command | None]) -> None:
        """Act on an `/edit`. The edit, its answer and the inbox record commit together."""
        if (command := await self._engine.read(read_command)) is None:
            return
        address = command.address

        def once(job: Callable[[UnitOfWork], None], work: UnitOfWork) -> None:
            if inbox.mark_seen(work, address, command.incoming.id):
                for piece in command.incoming.pieces:
                    inbox.mark_seen(work, address, piece.id)
                job(work)

        try:
            job = await self._prepare(command)
            await self._engine.write(partial(once, job))
        except (Refused, RowLocked) as refusal:
            text = cards.escape(_explain(refusal))
            await self._engine.write(partial(once, lambda work: work.post(address, text)))

    async def _prepare(self, command: Command) -> Callable[[UnitOfWork], None]:
        """Check a command, and return the job that carries it out."""
        named = _LEADING_ID.match(command.arguments)
        typed = command.arguments[named.end() if named else 0 :]
        which = replace(command, arguments=named[1] if named else "")
        decision, _ = await self._engine.read(lambda tx: votes.find_request(tx, which))
        request = await self._engine.open_for_edit(decision.id, command.sender)
        if command.incoming.pieces or command.incoming.files:  # Nothing tells how to join them.
            raise Invalid("Send the change as one text message, or edit the call in the console.")
        if not typed:
            return partial(self._post_prompt, request, command.address)
        texts, remark = _straightened(request, typed_edits.read(typed, request.fields))
        question = await self._engine.review_edit(request, request.with_texts(texts))

        def store(work: UnitOfWork) -> None:
            edited = call_edits.store(work, request, question)
            if remark or command.address not in edited.cards:  # Otherwise, the card says it all.
                short = cards.code_span(edited.id[: cards.SHORT_ID])
                work.post(command.address, f"{_replaced()} ({short}) {remark}".strip())

        return store

    @property
    def _limits(self) -> FormLimits | None:
        return self._channel.abilities.forms

    def _texts_in(self, form: FilledForm, request: Editable) -> dict[str, str]:
        """Return a form's texts by the names of their arguments."""
        fields, texts = {_key(field.name): field for field in request.fields}, {}
        for key, text in form.texts.items():
            if (field := fields.get(key)) is None:
                raise Conflict("The tool has changed since this form was opened. Press Edit again.")
            texts[field.name] = text = fix_surrogates(text)
            if self._limits and utf16_length(text) >= self._limits.characters:
                why = Text(
                    "{name} fills its field, so its end may have been cut off. Shorten it, or edit "
                    "the call in the console.",
                    name=field.name,
                )
                raise Invalid(why, field=field.name)
        return texts

    def _post_prompt(self, request: Editable, chat: Address, work: UnitOfWork) -> None:
        text = _prompt(request, takes_replies=self._limits is None)
        work.post(chat, text, session_id=request.decision.session_id)


def _form(request: Editable, limits: FormLimits) -> Form | None:
    """Build a form of the arguments that fit whole, or None if none of the call's own do."""
    fitting = [f for f in request.fields if utf16_length(f.text) < limits.characters]
    given = [field for field in request.fields if field.is_given]
    shown, note = fitting[: limits.fields], ""
    if any(field not in shown for field in given):
        shown = fitting[: limits.fields - 1]
        note = tr(
            "These arguments do not fit here, and stay as they are: {names}. The console and "
            "/edit can change them.",
            names=_names([field for field in given if field not in shown]),
        )
    if not any(field.is_given for field in shown):
        return None
    fields = tuple(
        FormField(_key(f.name), reveal_hidden(f.name) or "…", f.text, edit_fields.hint_for(f))
        for f in shown
    )
    return Form(request.decision.id, tr("Edit the call"), tr("Save"), fields, note)


def _prompt(request: Editable, *, takes_replies: bool) -> str:
    """Return the message that asks for typed changes, with the present values to copy from."""
    short, name = request.decision.id[: cards.SHORT_ID], cards.escape(request.editor.name[:60])
    main, given = typed_edits.main_field(request.fields), [f for f in request.fields if f.is_given]
    if takes_replies:
        how = tr("{name}, reply to this message with your change.", name=name)
    else:
        how = tr("{name}, send me `!edit {id}` and then your change.", name=name, id=short)
    if main and [main] == given:
        present = main.text
        what = tr("Give the whole new {argument}.", argument=cards.code_span(main.name))
    else:
        present, what = "\n".join(f"{field.name}: {field.text}" for field in given), ""
    lines = tr(
        "To set an argument by name, write a line `name: value`. The arguments are: {names}.",
        names=cards.escape(_names(request.fields)),
    )
    is_copyable = 0 < len(present) <= PROMPT_CHARACTERS and reveal_hidden(present) == present
    return join_paragraphs(
        f"✏️ **{tr('Edit the call')}** · `{short}`",
        " ".join(filter(None, (how, what, lines))),
        cards.code_block(present) if is_copyable else "",
        tr("Nothing runs until the new card is approved."),
    )


def _straightened(request: Editable, texts: Mapping[str, str]) -> tuple[dict[str, str], str]:
    """Return the texts without a keyboard's typography, and a remark if that changed any."""
    plain = dict(texts)
    for field in request.fields:
        if field.name in texts:
            plain[field.name] = typed_edits.straightened(field, texts[field.name])
    remark = tr("I made its typographic quotes and dashes plain.")
    return plain, "" if plain == texts else remark


def _explain(refusal: Refused | RowLocked) -> str:
    if isinstance(refusal, RowLocked):
        return tr("That request is busy, so nothing was edited. Please try again.")
    return tr("Nothing was edited. {why}", why=translate(str(refusal)))


def _replaced() -> str:
    return tr("The edited call has a new card.")


def _names(fields: list[EditField]) -> str:
    return shorten(reveal_hidden(", ".join(field.name for field in fields)), NAMES_CHARACTERS)


def _key(name: str) -> str:
    """Return a field's key. An argument's name may be too long for a platform, or too odd."""
    return digest(name)
