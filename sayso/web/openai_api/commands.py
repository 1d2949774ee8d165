"""Commands such as `!approve`, which a person types because these clients have no buttons."""

import re
from typing import cast

from sayso.runtime.approvals import cards, connect_links, voters
from sayso.runtime.core.errors import Refused
from sayso.runtime.core.records import Choice, Decision, Run
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import Person
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import decisions, transcripts
from sayso.runtime.runs.transcripts import Transcript

# `!` works as well as `/`, because some clients reserve `/` for their own commands.
_COMMAND = re.compile(
    r"[!/](status|stop|approve|deny|retry|done|continue|abandon)(?:\s+(.*))?", re.I | re.A | re.S
)
NOTHING = "Nothing waits in this conversation. If its messages were edited, look in the console."


def parse(content: str) -> tuple[str, str] | None:
    """Return the command and the text after it, or None if the message is not a command."""
    found = _COMMAND.fullmatch(content.strip())
    return (found[1].lower(), found[2] or "") if found else None


async def execute(
    engine: Engine,
    by: Person,
    transcript: Transcript,
    command: str,
    reason: str,
    downstream_token: str | None,
) -> tuple[str, Run] | None:
    """Carry out a command. Return the reply's opening text and the run to report on.

    Returns None if the conversation has no run that has ever been suspended. A vote applies only to
    the card in the message directly before the command.
    """

    def read(tx: Tx) -> tuple[Run | None, Decision | None]:
        if (run := transcripts.previous_run(tx, transcript)) is None:
            return None, None
        waiting = transcripts.undelivered_runs(tx, run.session_id)
        if waiting and not run.rests:
            run = waiting[-1]
        return run, transcripts.shown_decision(tx, transcript)

    run, card = await engine.read(read)
    if run is None or not run.rests:
        return None
    try:
        if command == "stop" and run.status in UNFINISHED:
            await engine.cancel(run.session_id, by, run.client_message_id)
        elif command not in ("status", "stop"):
            if card is None:
                return "That decided nothing: there is no open request just above it.", run
            conditions = reason.strip("` ").removeprefix(card.id[: cards.SHORT_ID])
            if command not in ("deny", "abandon"):
                decisions.check_unconditional(conditions)
            decided = await engine.decide(
                card.id, by, cast(Choice, command), reason, None, downstream_token
            )
            return cards.escape(cards.vote_confirmation(decided)), run
    except Refused as refusal:
        return cards.escape(str(refusal)), run
    return "", run


def hint(decision: Decision, origin: str, *, may_decide: bool) -> str:
    """Return the instructions that follow a card: which commands the person can send next."""
    if decision.kind == "question":
        return f"`!stop` ends this instead. (`{decision.id[: cards.SHORT_ID]}`)"
    if decision.kind == "connect":
        # The link itself stays out of the reply, which a client stores and sends back as history.
        page = f"{origin}{connect_links.PATH}/requests/{decision.id}"
        return (
            f"Open <{page}> where you are signed in to the console, and then send `!status`. "
            "`!deny` goes on without it."
        )
    if not may_decide:
        who = ", ".join(voters.named_approvers(decision)) or "an approver"
        who = "an admin" if decision.kind == "budget" else cards.escape(who)
        return f"This waits for {who}. Send `!status` for the result, or `!stop` to withdraw it."
    choices = [
        f"`!{choice}`" + (f" ({label})" if label.lower() != choice else "")
        for choice, label in cards.CHOICES[decision.kind].items()
    ]
    return f"Send {' or '.join(choices)}. If it is decided elsewhere, `!status` gets the result."
