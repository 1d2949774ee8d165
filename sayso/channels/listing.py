"""`/memory` and `/tools`."""

from sayso.channels.command import Command
from sayso.runtime.approval import cards
from sayso.runtime.errors import Invalid
from sayso.runtime.history import memory
from sayso.runtime.words import tr
from sayso.runtime.work import Work


def facts(work: Work, command: Command) -> str:
    address = command.incoming.address
    match command.rest.lower().split():
        case ["forget" | "delete", which]:
            count = memory.forget(work.tx, command.by, address, which)
            return tr("Forgot 1 fact.") if count == 1 else tr("Forgot {count} facts.", count=count)
        case [_, *_]:
            raise Invalid("Use /memory, /memory forget ID or /memory forget all.")
    known = memory.recall(work.tx, command.by, address)
    lines = [f"- `{fact.id}` {cards.escape(fact.text)}" for fact in known]
    if not lines:
        if address.private:
            return tr("I remember nothing about you.")
        return tr("I remember nothing about you from this group.")
    return "\n".join(
        [*lines, "", tr("`/memory forget ID` removes one, and `/memory forget all` all.")]
    )


def tools(work: Work, command: Command) -> str:
    by, toolbox = command.by, work.deps.tools
    lines = [tr("**Tools:** ") + ", ".join(f"`{name}`" for name in toolbox.serving(by.tenant)), ""]
    for part in toolbox.conditions(by.tenant):
        state = cards.escape(part.about[:100])
        if part.problem:  # It may name the machine's paths.
            state = "⚠️ " + (cards.escape(part.problem) if by.role == "admin" else tr("not working"))
        lines.append(f"- {part.kind} {cards.escape(part.name)}: {state}")
    return "\n".join(lines)
