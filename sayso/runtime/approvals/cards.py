"""Renders a decision as a card, which is a chat message with buttons.

A card is rendered again from its `Decision` record after every change. `long_cards.py`
renders the excerpt and the file for a card that does not fit in one message.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

import orjson

from sayso.runtime.audit.chain import SAYSO
from sayso.runtime.core import call_words
from sayso.runtime.core.i18n import Text, tr, translate
from sayso.runtime.core.records import Choice, Decision, DecisionKind, DecisionStatus
from sayso.runtime.core.safe_text import CARD_MARK, reveal_hidden
from sayso.runtime.core.values import (
    WEB,
    Address,
    Button,
    Json,
    Mention,
    Person,
    ToolCall,
    as_written,
    is_platform_group,
    join_paragraphs,
)
from sayso.runtime.ports.coding_agents import OTHER_TOOL, START_TOOL
from sayso.runtime.ports.snapshots import APPLY_TOOL, UNDO_TOOL
from sayso.runtime.unit_of_work import UnitOfWork

CHOICES: dict[DecisionKind, dict[Choice, str]] = {
    "call": {"approve": "Approve", "deny": "Deny"},
    "plan": {"approve": "Approve", "deny": "Deny"},
    "outcome": {"retry": "Run again", "done": "It ran", "abandon": "Abandon"},
    "change": {"continue": "Continue", "abandon": "Abandon"},
    "question": {"answer": "Answer"},
    "budget": {"approve": "Extend", "deny": "Stop"},
    "connect": {"deny": "Not now"},  # No vote can stand in for a sign-in.
}
GRANTS: dict[str, str] = {
    "task": "Allow for this task",
    "session": "Allow in this session",
    "always": "Always allow",
}
TITLES: dict[DecisionKind, str] = {
    "call": "Approval needed",
    "plan": "Approve this plan?",
    "outcome": "Did this run?",
    "change": "Go on with this run?",
    "question": "A question",
    "budget": "Budget reached",
    "connect": "Connect your account",
}
SETTLED: dict[DecisionStatus, str] = {
    "approved": "Approved",
    "denied": "Denied",
    "retried": "Sent to run again",
    "done": "Marked as having run",
    "continued": "Continued",
    "abandoned": "Abandoned",
    "answered": "Answered",
    "expired": "Expired undecided",
    "void": "Withdrawn, as its run ended",
}
EDIT = "edit"  # The Edit button's data is `edit:ID:N`, where N numbers the copy of the card.
SHORT_ID = 8  # The number of characters of a decision's id that people see.
MAX_CHOICES, LABEL_CHARACTERS = 10, 40
PATH_CHARACTERS, CODE_SPAN_CHARACTERS = 60, 130
LONG_CHARACTERS = 16_000
MAX_NAMED = 15  # How many approvers a message names.
PLAN_ID = "plan_"  # The id prefix of the call that represents a whole plan.
_CARD_SLOT = re.compile(r"([0-9a-f]{24})\.\d+")
# The file tools whose diff shows a call's text, with the arguments that hold that text.
_EDITS = {"write_file": ("content",), "edit_file": ("old", "new")}
_OMISSION = re.compile(r"^\[[\d,]+ (more lines are added here|characters left out)\]", re.MULTILINE)


def show(work: UnitOfWork, decision: Decision) -> None:
    """Post or update every copy of the card."""
    session_id = decision.session_id
    for copy, (slot, address) in enumerate(zip(slots(decision), decision.cards, strict=True)):
        with work.language_of(address):
            text = _placeholder(decision) if is_long(decision) else markdown(decision, address)
            buttons = _buttons(decision, copy)
        mentioned = mentions(_named(decision), address)
        work.post(
            address,
            text,
            slot=slot,
            buttons=buttons,
            mentions=mentioned,
            session_id=session_id,
            card=True,
        )


def is_long(decision: Decision) -> bool:
    """Whether a card is too long to render in a transaction. The channel's sender renders it."""
    length = length_of_call(decision) + len(decision.diff or "")
    return shows_call(decision) and length > LONG_CHARACTERS


def shows_call(decision: Decision) -> bool:
    """Whether the card shows a call's arguments, for people to decide on."""
    return decision.call is not None and decision.kind not in ("question", "connect")


def why_not_editable(decision: Decision) -> str | None:
    """Return why a request has no arguments that a person could edit, or None if it has."""
    if decision.kind == "plan":
        return Text("A plan cannot be edited. Deny it with a reason instead.")
    if decision.kind != "call" or decision.call is None:
        return Text("Only a tool call that waits for approval can be edited.")
    if decision.call.tool in (APPLY_TOOL, UNDO_TOOL):
        return Text("These changes cannot be edited. Deny them with a reason instead.")
    if decision.call.tool in (START_TOOL, OTHER_TOOL):
        return Text("This call of a coding agent cannot be edited. Deny it with a reason instead.")
    return None


def offers_edit(decision: Decision) -> bool:
    return bool(decision.call and decision.call.arguments) and not why_not_editable(decision)


def edit_note(decision: Decision) -> str:
    """Say who edited a request's call, and what the latest edit changed. Empty if nobody did."""
    if not (edit := decision.edit):
        return ""
    return tr(
        "Edited by {names}. It replaces request {id}, with a change to: {arguments}.",
        names=", ".join(dict.fromkeys(f"{person.name} ({person.id})" for person in edit.editors)),
        id=edit.replaces[:SHORT_ID],
        arguments=call_words.shorten(", ".join(edit.changed), CODE_SPAN_CHARACTERS),
    )


def length_of_call(decision: Decision) -> int:
    """Return the length of the summary and of the arguments that the card shows."""
    call = decision.call and beside_diff(decision.call, decision.diff, decision.summary)
    return len(decision.summary or "") + (len(orjson.dumps(call.arguments)) if call else 0)


def decision_id_in(slot: str) -> str | None:
    """Return the id of the decision whose card is in this outbox slot, if the slot is a card's."""
    return found[1] if (found := _CARD_SLOT.fullmatch(slot)) else None


def answers(decision: Decision) -> dict[str, str]:
    """Return a question's choices, keyed by the value that each one's button sends."""
    asked = decision.call.arguments if decision.call and decision.kind == "question" else {}
    return {f"answer{n}": choice for n, choice in enumerate(asked.get("choices") or ())}


def slots(decision: Decision) -> tuple[str, ...]:
    """Return the outbox slot of each copy of the card."""
    return tuple(f"{decision.id}.{number}" for number in range(len(decision.cards)))


def markdown(
    decision: Decision, address: Address | None = None, *, has_buttons: bool = True
) -> str:
    """Render the whole card for a chat. For a long call, this is slow enough to need a thread."""
    if decision.call and decision.kind == "question":
        return _question(decision, decision.call.arguments["question"])
    if decision.kind == "connect":
        is_sent = decision.status == "pending" and decision.asker.channel != WEB
        return frame(decision, "", [tr("I send the link in a direct message.")] * is_sent)
    body = [argument(name, value) for name, value in arguments_of(decision)]
    if decision.diff:
        body.append(diff_block(reveal_hidden(decision.diff)))
    summary = translate(call_words.summary_of(decision) or "")
    return frame(decision, summary, body, address, has_buttons=has_buttons)


def frame(
    decision: Decision,
    summary: str,
    body: list[str],
    address: Address | None = None,
    *,
    has_buttons: bool = True,
) -> str:
    """Put a card's opening lines above its body, and its reason and state below it."""
    pending = decision.status == "pending"
    title = tr(TITLES[decision.kind]) if pending else tr("Request")
    heading = f"**{title}** · `{decision.id[:SHORT_ID]}`"
    if call := decision.call:
        what = tr("A plan") if decision.kind == "plan" else code_span(call.tool)
        heading += "\n" + tr("{what}, for {name}", what=what, name=name_with_id(decision.asker))
    opening = "\n".join(escape(line) for line in summary.split("\n") if line.strip())
    lines = [f"{CARD_MARK} {join_paragraphs(opening, heading)}", *filter(None, body)]
    lines += [f"✏️ {escape(edit_note(decision))}"] if decision.edit else []
    lines += _background(decision) if address and is_copy(decision, address) else ()
    lines.append(escape(translate(decision.reason)))
    if not pending:
        lines.append(f"**{escape(outcome(decision))}**")
    else:
        if named := _named(decision):
            lines.append(tr("Approvers: {who}", who=name_list(named, address)))
        if decision.policy.quorum > 1:
            agreed = ", ".join(escape(vote.name) for vote in decision.votes) or tr("nobody yet")
            quorum = decision.policy.quorum
            lines.append(tr("{count} people must agree. So far: {who}.", count=quorum, who=agreed))
        lines += [f"⚠️ {escape(translate(warning))}" for warning in decision.warnings]
        if has_buttons and "task" in decision.offers:
            lines.append(task_offer())
        lines.append(tr("Open until {time}.", time=_expiry_time(decision)))
    return "\n\n".join(lines)


def origin(decision: Decision) -> Address | None:
    """Return the chat that the request came from, if it is known."""
    return decision.cards[0] if decision.briefing and decision.briefing.from_chat else None


def is_copy(decision: Decision, address: Address) -> bool:
    """Whether the card's readers in this chat have not seen the conversation that led to it."""
    return decision.briefing is not None and address != origin(decision)


def mentions(names: Sequence[str], address: Address | None) -> list[Mention]:
    """Return the mentions for `name_list`. Only someone on the chat's own platform has one."""
    found = []
    for number, name in enumerate(names[:MAX_NAMED]):
        channel, _, platform_id = (label := as_written(name)).partition(":")
        if address and channel == address.channel:
            # `escape` spells out this bracket, so nobody's words can imitate the placeholder.
            found.append(Mention(f"⟨{number}⟩", platform_id, label, is_platform_group(name)))
    return found


def name_list(names: Sequence[str], address: Address | None) -> str:
    """Name people and groups. Post the text together with their `mentions`."""
    placeholders = {mention.label: mention.text for mention in mentions(names, address)}
    shown = (placeholders.get(label) or escape(label) for label in map(as_written, names))
    text = ", ".join(list(shown)[:MAX_NAMED])
    more = len(names) - MAX_NAMED
    return tr("{names} and {count} more", names=text, count=more) if more > 0 else text


def _named(decision: Decision) -> Sequence[str]:
    is_open = decision.status == "pending"
    return decision.briefing.approvers if decision.briefing and is_open else ()


def _background(decision: Decision) -> list[str]:
    """Return the paragraphs that tell a copy's readers what led to the call."""
    assert decision.briefing
    quoted = (
        (tr("The request:"), decision.briefing.request),
        (tr("The agent's reason, in its own words:"), decision.briefing.agents_reason),
    )
    return [f"{label}\n> {escape(words)}" for label, words in quoted if words]


def task_offer() -> str:
    return tr(
        "“Allow for this task” also allows the later calls for this message that can change only "
        "the workspace."
    )


def argument(name: str, value: str) -> str:
    return f"{escape(name)}:\n{code_block(value)}"


def diff_block(diff: str) -> str:
    return tr("What it changes:") + "\n" + code_block(diff, "diff")


def reminder(decision: Decision) -> str:
    if decision.kind == "connect":
        return tr(
            "Reminder: I still wait for {name} to connect {service}. The link expires at {time}.",
            name=escape(decision.asker.name),
            service=escape(decision.service or ""),
            time=_expiry_time(decision),
        )
    if decision.asked_of:
        return tr(
            "Reminder: my question is still open. It expires at {time}.",
            time=_expiry_time(decision),
        )
    return tr(
        "Reminder: {name} still waits for a decision on {what} (`{id}`). It expires at {time}.",
        name=escape(decision.asker.name),
        what=f"`{decision.call.tool}`" if decision.call and decision.kind == "call" else tr("this"),
        id=decision.id[:SHORT_ID],
        time=_expiry_time(decision),
    )


def name_with_id(person: Person) -> str:
    """Format a person's name with their id, because anyone can choose any display name."""
    return f"{escape(person.name)} ({escape(person.id)})"


def outcome(decision: Decision) -> str:
    """Describe in one line who decided what."""
    if decision.replaced_by:
        return tr("Edited, and replaced by request {id}", id=decision.replaced_by[:SHORT_ID])
    text = tr(SETTLED[decision.status])
    if decision.kind == "budget":
        text = {"approved": tr("Extended"), "denied": tr("Stopped")}.get(decision.status, text)
    if decision.kind == "connect":
        text = {"approved": tr("Connected"), "denied": tr("Declined")}.get(decision.status, text)
    if decision.votes and decision.status not in ("expired", "void"):
        last = decision.votes[-1]
        names = ", ".join(v.name for v in decision.votes if v.choice == last.choice)
        text = tr("{verdict} by {names}", verdict=text, names=names)
        if last.grant == "task":
            text += tr(", and allowed for this task")
        elif last.grant == "session":
            text += tr(", and allowed in this session")
        elif last.grant:
            text += tr(", and allowed always")
        if last.reason:
            reason = translate(last.reason) if last.person_id == SAYSO else last.reason[:1000]
            if last.choice in ("deny", "abandon", "answer"):
                text += tr(": {reason}", reason=reason)
            else:
                text += tr(" (with a note, which changes nothing: {note})", note=reason)
    return text


def vote_confirmation(decision: Decision) -> str:
    """Return the confirmation for someone who has just voted."""
    if decision.status == "pending":
        count, quorum = len(decision.votes), decision.policy.quorum
        return tr("Counted: {count} of {quorum}.", count=count, quorum=quorum)
    return outcome(decision) + tr(".")


def displayed_arguments(call: ToolCall) -> list[tuple[str, str]]:
    """Return each argument's name and full value, with hidden characters spelled out."""
    arguments = _plan_parts(call.arguments) if call.id.startswith(PLAN_ID) else call.arguments
    return [
        (
            reveal_hidden(name),
            reveal_hidden(value if isinstance(value, str) else orjson.dumps(value).decode()),
        )
        for name, value in arguments.items()
    ]


def arguments_of(decision: Decision) -> list[tuple[str, str]]:
    """Return the arguments that a card shows, as `displayed_arguments` does."""
    if decision.call is None:
        return []
    return displayed_arguments(beside_diff(decision.call, decision.diff, decision.summary))


def beside_diff(call: ToolCall, diff: str | None, summary: str | None) -> ToolCall:
    """Return the call without the arguments that its diff or its summary already shows in full."""
    arguments = call.arguments
    shown: set[str] = set()
    # A card that an earlier version stored may have a diff that leaves out some of the new text.
    if call.tool in _EDITS and diff and diff.startswith("--- ") and not _OMISSION.search(diff):
        shown = set(_EDITS[call.tool])
        if diff.split("\n", 2)[1:2] == [f"+++ {arguments.get('path')}"]:
            shown.add("path")
    elif call.tool == "apply_changes" and summary and str(arguments.get("summary")) in summary:
        shown = {"summary"}
    return replace(call, arguments={k: v for k, v in arguments.items() if k not in shown})


def short_path(path: str) -> str:
    return path if len(path) <= PATH_CHARACTERS else "…" + path[1 - PATH_CHARACTERS :]


def code_span(text: str) -> str:
    """Return Markdown that displays this text literally, as code on one line."""
    shown = reveal_hidden(" ".join(text.split())) or "…"
    shown = call_words.shorten(shown, CODE_SPAN_CHARACTERS)
    if "`" not in shown:
        return f"`{shown}`"
    fence = "`" * (1 + max(map(len, re.findall("`+", shown))))
    return f"{fence} {shown} {fence}"


def escape(text: str) -> str:
    """Return one line of Markdown that displays this text literally."""
    # A closing bracket needs no escape. With one, `\[a=b\]` would be a formula.
    return re.sub(r"[\\`*_\[<>~|&#!+$-]", r"\\\g<0>", reveal_hidden(" ".join(text.split())))


def _placeholder(decision: Decision) -> str:
    """Return the text that stands for a long card in the outbox, where an admin may see it."""
    return frame(decision, "", [])


def _buttons(decision: Decision, copy: int) -> list[Button]:
    buttons, target = [], ":".join(filter(None, (decision.id, decision.edition)))
    if decision.status == "pending" and decision.kind == "question":
        # The labels are numbered, so that a choice cannot imitate an Approve button.
        for number, (choice, answer) in enumerate(answers(decision).items(), 1):
            label = reveal_hidden(" ".join(f"{number}. {answer}".split()))
            label = label[: LABEL_CHARACTERS - 1] + "…" if len(label) > LABEL_CHARACTERS else label
            buttons.append(Button(label, f"{choice}:{target}"))
    elif decision.status == "pending":
        for number, (choice, label) in enumerate(CHOICES[decision.kind].items()):
            data = f"{choice}:{target}"
            if choice in ("deny", "abandon"):
                buttons.append(Button(tr(label), data, "danger"))
            else:
                buttons.append(Button(tr(label), data, "plain" if number else "primary"))
        if offers_edit(decision):
            buttons.append(Button(tr("Edit"), f"{EDIT}:{decision.id}:{copy}"))
        buttons += [Button(tr(GRANTS[s]), f"{s}:{target}") for s in decision.offers]
    return buttons


def _expiry_time(decision: Decision) -> str:
    return f"{datetime.fromtimestamp(decision.expires_at, UTC):%Y-%m-%d %H:%M} UTC"


def _question(decision: Decision, question: str) -> str:
    lines = [tr("**A question** for {name}", name=escape(decision.asker.name)), escape(question)]
    if decision.status != "pending":
        return "\n\n".join([*lines, f"**{escape(outcome(decision))}**"])
    choices = [f"{n}. {escape(text)}" for n, text in enumerate(answers(decision).values(), 1)]
    how = tr("Choose one, or reply in your own words.") if choices else tr("Reply to answer it.")
    lines += ["\n".join(choices), escape(translate(decision.reason)), how]
    return "\n\n".join(filter(None, lines))


def _plan_parts(plan: Json) -> Json:
    parts = {tr("Steps"): "\n".join(f"{n}. {step}" for n, step in enumerate(plan["steps"], 1))}
    for number, call in enumerate(plan["calls"], 1):
        for name, value in (call["arguments"] or {tr("no arguments"): "{}"}).items():
            label = tr("Call {number}, {tool}, {name}", number=number, tool=call["tool"], name=name)
            parts[label] = value
    return parts


def code_block(text: str, language: str = "") -> str:
    if not text.strip():
        return tr("({count} blank characters)", count=len(text))
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{text}\n{fence}"
