"""How a decision looks in chat. A card is drawn afresh from its record at every change."""

import re
from datetime import UTC, datetime

import orjson

from sayso.runtime.records import Choice, Decision, DecisionKind, DecisionStatus
from sayso.runtime.values import Button, Json, Person, ToolCall
from sayso.runtime.visible import CARD_MARK, revealed
from sayso.runtime.work import Work

CHOICES: dict[DecisionKind, dict[Choice, str]] = {
    "call": {"approve": "Approve", "deny": "Deny"},
    "plan": {"approve": "Approve", "deny": "Deny"},
    "outcome": {"retry": "Run again", "done": "It ran", "abandon": "Abandon"},
    "change": {"continue": "Continue", "abandon": "Abandon"},
    "question": {"answer": "Answer"},
    "budget": {"approve": "Extend", "deny": "Stop"},
}
GRANTS: dict[str, str] = {"session": "Allow in this session", "always": "Always allow"}
TITLES: dict[DecisionKind, str] = {
    "call": "Approval needed",
    "plan": "Approve this plan?",
    "outcome": "Did this run?",
    "change": "Go on with this run?",
    "question": "A question",
    "budget": "Budget reached",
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
SHORT_ID = 8
MAX_CHOICES, LABEL_CHARACTERS = 10, 40
PLAN_ID = "plan_"  # How the id of the call that stands for a whole plan begins.


def show(work: Work, decision: Decision) -> None:
    """Post or update every copy of the card."""
    buttons = []
    if decision.status == "pending" and decision.kind == "question":
        # Numbered, so that no choice can pass for the button of an approval.
        for number, (choice, answer) in enumerate(answers(decision).items(), 1):
            label = revealed(" ".join(f"{number}. {answer}".split()))
            label = label[: LABEL_CHARACTERS - 1] + "…" if len(label) > LABEL_CHARACTERS else label
            buttons.append(Button(label, f"{choice}:{decision.id}"))
    elif decision.status == "pending":
        for number, (choice, label) in enumerate(CHOICES[decision.kind].items()):
            data = f"{choice}:{decision.id}"
            if choice in ("deny", "abandon"):
                buttons.append(Button(label, data, "danger"))
            else:
                buttons.append(Button(label, data, "plain" if number else "primary"))
        buttons += [Button(GRANTS[scope], f"{scope}:{decision.id}") for scope in decision.offers]
    text, session_id = markdown(decision), decision.session_id
    for slot, address in zip(slots(decision), decision.cards, strict=True):
        work.post(address, text, slot=slot, buttons=buttons, session_id=session_id, card=True)


def answers(decision: Decision) -> dict[str, str]:
    """A question's choices, by what their buttons send."""
    asked = decision.call.arguments if decision.call and decision.kind == "question" else {}
    return {f"answer{n}": choice for n, choice in enumerate(asked.get("choices") or ())}


def slots(decision: Decision) -> tuple[str, ...]:
    return tuple(f"{decision.id}.{number}" for number in range(len(decision.cards)))


def markdown(decision: Decision) -> str:
    pending = decision.status == "pending"
    if decision.call and decision.kind == "question":
        return _question(decision, decision.call.arguments["question"])
    title = TITLES[decision.kind] if pending else "Request"
    lines = [f"{CARD_MARK} **{title}** · `{decision.id[:SHORT_ID]}`"]
    if call := decision.call:
        what = "A plan" if decision.kind == "plan" else f"`{call.tool}`"
        lines.append(f"{what}, for {named(decision.asker)}")
        lines += [f"{escape(name)}:\n{_fenced(value)}" for name, value in shown(call)]
    if decision.diff:
        lines.append(f"What it changes:\n{_fenced(revealed(decision.diff), 'diff')}")
    lines.append(escape(decision.reason))
    if not pending:
        lines.append(f"**{escape(outcome(decision))}**")
    else:
        if decision.policy.quorum > 1:
            agreed = ", ".join(escape(vote.name) for vote in decision.votes) or "nobody yet"
            lines.append(f"{decision.policy.quorum} people must agree. So far: {agreed}.")
        lines += [f"⚠️ {escape(warning)}" for warning in decision.warnings]
        lines.append(f"Open until {_until(decision)}.")
    return "\n\n".join(lines)


def reminder(decision: Decision) -> str:
    what = f"`{decision.call.tool}`" if decision.call and decision.kind == "call" else "this"
    who = escape(decision.asker.name)
    waits = f"{who} still waits for a decision on {what} (`{decision.id[:SHORT_ID]}`)"
    waits = "my question is still open" if decision.asked_of else waits
    return f"Reminder: {waits}. It expires at {_until(decision)}."


def _until(decision: Decision) -> str:
    return f"{datetime.fromtimestamp(decision.expires_at, UTC):%Y-%m-%d %H:%M} UTC"


def named(person: Person) -> str:
    """Anyone can take any display name, so the id goes with it."""
    return f"{escape(person.name)} ({escape(person.id)})"


def _question(decision: Decision, question: str) -> str:
    lines = [f"**{TITLES['question']}** for {escape(decision.asker.name)}", escape(question)]
    if decision.status != "pending":
        return "\n\n".join([*lines, f"**{escape(outcome(decision))}**"])
    choices = [f"{n}. {escape(text)}" for n, text in enumerate(answers(decision).values(), 1)]
    how = "Choose one, or reply in your own words." if choices else "Reply to answer it."
    return "\n\n".join(filter(None, [*lines, "\n".join(choices), escape(decision.reason), how]))


def outcome(decision: Decision) -> str:
    """Who decided what, in one line."""
    text = SETTLED[decision.status]
    if decision.kind == "budget":
        text = {"approved": "Extended", "denied": "Stopped"}.get(decision.status, text)
    if decision.votes and decision.status not in ("expired", "void"):
        last = decision.votes[-1]
        text += " by " + ", ".join(v.name for v in decision.votes if v.choice == last.choice)
        if last.grant:
            text += f", and allowed {'in this session' if last.grant == 'session' else 'always'}"
        if last.reason:
            text += f": {last.reason[:1000]}"
    return text


def receipt(decision: Decision) -> str:
    """For someone who has just voted."""
    if decision.status == "pending":
        return f"Counted: {len(decision.votes)} of {decision.policy.quorum}."
    return f"{outcome(decision)}."


def shown(call: ToolCall) -> list[tuple[str, str]]:
    """Each argument in full, with characters that would hide or reorder text spelled out."""
    arguments = _plan_parts(call.arguments) if call.id.startswith(PLAN_ID) else call.arguments
    return [
        (
            revealed(name),
            revealed(value if isinstance(value, str) else orjson.dumps(value).decode()),
        )
        for name, value in arguments.items()
    ]


def _plan_parts(plan: Json) -> Json:
    parts = {"Steps": "\n".join(f"{n}. {step}" for n, step in enumerate(plan["steps"], 1))}
    for number, call in enumerate(plan["calls"], 1):
        for name, value in (call["arguments"] or {"no arguments": "{}"}).items():
            parts[f"Call {number}, {call['tool']}, {name}"] = value
    return parts


def escape(text: str) -> str:
    """One line of Markdown that shows this text as it is."""
    return re.sub(r"[\\`*_\[\]<>~|&#!+-]", r"\\\g<0>", revealed(" ".join(text.split())))


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return (
        f"{fence}{language}\n{text}\n{fence}" if text.strip() else f"({len(text)} blank characters)"
    )
