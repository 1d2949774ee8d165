"""Finds the people whom an agent's answer mentions. Only those who take part can be mentioned."""

from collections import Counter

from sayso.runtime.core.records import Run
from sayso.runtime.core.values import Mention
from sayso.runtime.ports.store import Tx

RECENT_RUNS = 100  # Whoever sent one of the conversation's latest messages takes part in it.
MAX_MENTIONED = 10
_EVERYONE = ("everyone", "here", "channel", "all")


def in_answer(tx: Tx, run: Run, text: str) -> list[Mention]:
    """Return a mention for each `@NAME` or `<@ID>` that means exactly one person who takes part."""
    if run.address is None or run.address.private or "@" not in text:
        return []
    runs = tx.runs.find(session_id=run.session_id, order="-created_at", limit=RECENT_RUNS)
    senders = (each.sender for each in reversed(runs) if each.sender.channel == run.address.channel)
    names = {sender.user: " ".join(sender.name.split()) for sender in senders}
    namesakes = Counter(names.values())
    found: list[Mention] = []
    for user, name in names.items():
        spellings = [f"<@{user}>"]
        if name and namesakes[name] == 1 and name.lower() not in _EVERYONE:
            spellings.append(f"@{name}")
        found += [Mention(each, user, f"@{name}") for each in spellings if each in text]
    return found[:MAX_MENTIONED]
