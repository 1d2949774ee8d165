"""Builds a coding agent's prompt from the ledger entries that its own session does not hold."""

from collections.abc import Sequence

import orjson

from sayso.runtime.core.records import Entry, Outcome, Step
from sayso.runtime.core.values import Json, Message, join_paragraphs
from sayso.runtime.execution.turn import Turn
from sayso.runtime.models.projection import clip
from sayso.runtime.ports.coding_process import Bookmark

MAX_EARLIER_CHARACTERS, MAX_CALL_CHARACTERS = 30_000, 2000
_IN_CHAT = "[Sayso runs you from a chat, in a sandbox with no open network. Ask questions as text."
_IN_COPY = (
    " You work in a private copy. When your turn ends, people are asked to apply its changes."
)
_CONTINUE = (
    "[Sayso: you were interrupted. Check what is already done, and go on with this request:]\n{}"
)


def is_current(bookmark: Bookmark | None, turn: Turn) -> bool:
    """Whether the agent's session matches the history. After a retry or `/compact`, it does not."""
    return bookmark is not None and any(entry.seq == bookmark.seq for entry in turn.entries)


def has_news(turn: Turn, prompted_at: int) -> bool:
    """Whether a steering instruction has entered the ledger since the agent was prompted."""
    return any(e.seq > prompted_at and e.message.role == "user" for e in turn.entries)


def for_new_session(turn: Turn, instructions: str) -> str:
    where = _IN_CHAT + (_IN_COPY if turn.area.kind == "copy" else "") + "]"
    opening = join_paragraphs(where, turn.agent.system_prompt, instructions)
    return turn.mask(join_paragraphs(opening, _news(turn, turn.entries)))


def for_resumed_session(turn: Turn, bookmark: Bookmark) -> str:
    later = (entry for entry in turn.entries if entry.seq > bookmark.seq)
    # The agent knows its own words.
    unknown = [e for e in later if e.run_id != bookmark.run_id or e.message.role == "user"]
    text = turn.mask(_news(turn, unknown))
    # The agent would run a leading slash as one of its own commands, which can change its mode.
    return f"[Message:] {text}" if text.lstrip().startswith("/") else text


def tell(turn: Turn, text: str) -> None:
    """Add a notice from Sayso to the agent's next prompt."""
    turn.record(Message("user", f"[Sayso: {text}]"), "aside")


def about_result(tool: str, arguments: Json, outcome: Outcome) -> str:
    call = clip(_written(tool, arguments), MAX_CALL_CHARACTERS)
    return f"About your call {call}: {outcome.text} Go on from there."


def about_approval(step: Step) -> str:
    call = _written(step.call.tool, step.call.arguments)
    if step.edit:  # The agent has never seen this call, so it gets the whole of it.
        return (
            "You were stopped while people decided on your last call, so it has not run. They "
            f"have changed it, and approved this in its place: {call}. Make exactly that call now "
            "with your own tool, and then go on. Do not repeat your version."
        )
    return (
        f"You were stopped while people decided on your call {clip(call, MAX_CALL_CHARACTERS)}, so "
        "it has not run. They have approved it. Make exactly the same call again, and then go on."
    )


def _written(tool: str, arguments: Json) -> str:
    return f"{tool} {orjson.dumps(arguments).decode()}"


def _news(turn: Turn, entries: Sequence[Entry]) -> str:
    """Quote what others have said, and end with this run's own messages and notices."""
    run, earlier, new = turn.run, [], []
    for entry in entries:
        message = entry.message
        is_words = message.role in ("user", "assistant") or entry.kind == "compaction"
        if entry.run_id == run.id and message.role == "user":
            new.append(message.content)
        elif is_words and message.content.strip():
            earlier.append(f"{message.role}: {message.content}")
        earlier += (f"call: {clip(_written(c.tool, c.arguments), 200)}" for c in message.calls)
    quoted = clip("\n".join(earlier), MAX_EARLIER_CHARACTERS)
    meanwhile = quoted and f"[Earlier in this chat:\n{quoted}\n]"
    return join_paragraphs(meanwhile, *(new or [_CONTINUE.format(run.model_content)]))
