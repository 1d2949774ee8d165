"""What the chat page, the lists and a search cost with 10,000 messages stored and with a million.

.venv/bin/python -m bench.conversations

A tenth of the messages are in one conversation, and the rest in conversations of ten. Each has 12
words, drawn as in `bench.search`. Filling the database takes a few minutes.
"""

import asyncio
import random
from dataclasses import replace

from bench import console
from bench.search import WEIGHTS, WORDS
from sayso.adapters.conversation_search.index import scope_term
from sayso.runtime.core.records import MessageTerms
from sayso.runtime.core.values import Message
from sayso.runtime.ports.search import scopes_of

SIZES = (10_000, 1_000_000)
TURNS = 5  # In a short conversation.
PAGES = [
    ("admin", "/?session={session}"),
    ("admin", "/page/feed?session={session}"),  # The long conversation's turns, and the sidebar.
    ("admin", "/?session={session}&at={run}"),
    ("admin", "/page/turns-before/{run}"),
    ("admin", "/v1/chatbot/1/sessions/{session}/messages?limit=50"),
    ("admin", "/console/conversations"),
    ("admin", "/console/conversations?cursor={time}"),
    ("admin", "/console/conversations?show=archived"),
    ("ada", "/console/conversations"),
    ("ada", "/api/v1/sessions"),
    ("ada", "/api/v1/sessions?conversationId=none"),
    ("admin", "/console/search?q=nowhere"),
    ("ada", "/console/search?q=nowhere"),
    ("ada", "/console/search?q=w3+nowhere"),
    ("admin", "/console/search?q=w3"),
]


def multiply(tx, run_id, size):
    """Store so many messages, already indexed. Returns a run in the middle of the long session."""
    run, rng, turns = tx.runs.get(id=run_id), random.Random(1), size // 2
    session, [entry, *_] = tx.sessions.get(id=run.session_id), tx.entries.find(run_id=run_id)
    [event] = tx.events.find(run_id=run_id, type="complete")
    lengths = [TURNS] * (turns * 9 // 10 // TURNS) + [turns // 10]
    at = run.created_at - turns
    for number, length in enumerate(lengths):
        sender = replace(run.sender, user=console.PEOPLE[number % len(console.PEOPLE)])
        home = replace(session, id=f"{int(at * 1000):012x}{number:020x}", owner=sender.id)
        home.created_at, home.active_at, home.archived = at, at + length, number % 10 == 1
        home.turns = home.last_event = length
        home.last_entry = home.indexed_entry = 2 * length
        tx.sessions.add(home)
        scopes = " ".join(map(scope_term, scopes_of(home, None, entry)))
        runs, entries, rows, events = [], [], [], []
        for turn in range(length):
            name, at = f"{int(at * 1000):012x}{0:020x}", at + 1
            said = [" ".join(rng.choices(WORDS, cum_weights=WEIGHTS, k=12)) for _ in range(2)]
            copy = replace(run, id=name, turn_id=name, client_message_id=name, created_at=at)
            copy.session_id, copy.sender, copy.sender_id = home.id, sender, sender.id
            copy.content, copy.model_content, copy.answer = said[0], *said
            copy.after_event, copy.after_entry = turn, 2 * turn
            runs.append(copy)
            own = {"session_id": home.id, "run_id": name, "created_at": at}
            events.append(replace(event, seq=turn + 1, data={}, **own))
            for seq, message in enumerate(map(Message, ("user", "assistant"), said), 2 * turn + 1):
                entries.append(replace(entry, seq=seq, message=message, **own))
                terms = f"{scopes} {message.content}"
                rows.append(
                    MessageTerms(tenant="default", session_id=home.id, seq=seq, terms=terms)
                )
        tx.runs.add(*runs)
        tx.entries.add(*entries)
        tx.message_terms.add(*rows)
        tx.events.add(*events)
    return runs[len(runs) // 2]


if __name__ == "__main__":
    asyncio.run(console.compare(multiply, SIZES, "messages", PAGES))
