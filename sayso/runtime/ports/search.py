"""The port for the full-text search of conversations.

Each message is indexed under *scopes*, which say who may find it. A search names one scope, so it
never reads a message that its caller may not see.
"""

from dataclasses import dataclass
from typing import Protocol

from sayso.runtime.core.records import Entry, Run, Session
from sayso.runtime.core.values import WEB, Address
from sayso.runtime.ports.store import Tx

MAX_QUERY_CHARACTERS = 400


def tenant_scope(tenant: str) -> str:
    return f"tenant/{tenant}"


def owner_scope(tenant: str, person_id: str) -> str:
    """The sessions that belong to this person."""
    return f"owner/{tenant}/{person_id}"


def person_scope(tenant: str, person_id: str) -> str:
    """The turns that this person asked for, in any chat."""
    return f"person/{tenant}/{person_id}"


def chat_scope(address: Address) -> str:
    """What was said in this chat, with all its threads."""
    return f"chat/{address.channel}/{address.chat}"


def private_scope(session: Session, person_id: str) -> str:
    """The scope that a turn which answers only this person can search.

    An HTTP client that names its conversations may be serving many people with one token.
    """
    if session.conversation and person_id.startswith(f"{WEB}:"):
        return f"session/{session.id}"
    return person_scope(session.tenant, person_id)


def scopes_of(session: Session, run: Run | None, entry: Entry) -> list[str]:
    scopes = [tenant_scope(session.tenant)]
    scopes += [owner_scope(session.tenant, session.owner)] if session.owner else []
    if entry.kind != "message" or entry.message.role == "tool":  # Only people search these.
        return scopes
    if person_id := run.sender_id if run else session.owner:
        scopes.append(private_scope(session, person_id))
    if run and run.address and not run.address.private:
        # A chat sees a scheduled run's answer, but not the prompt that its maker wrote.
        is_answer = entry.message.role == "assistant" and not entry.message.calls
        scopes += [chat_scope(run.address)] if is_answer or not run.schedule_id else []
    return scopes


def index_title_again(tx: Tx, session: Session) -> None:
    """Have a locked session's new title indexed. A title is indexed with the first entry."""
    tx.message_terms.delete(session_id=session.id, seq=1)
    session.indexed_entry = 0  # The entries that still have their rows are skipped.


@dataclass(frozen=True, slots=True)
class Match:
    """An indexed message that has all the words of a query."""

    place: int  # The cursor for the matches that come after this one.
    entry: Entry
    text: str  # What was said in the entry.


Excerpt = list[tuple[str, bool]]  # Pieces of a text, each with whether it matches the query.


class ConversationIndex(Protocol):
    async def run(self) -> None:
        """Index new messages from time to time, until cancelled."""

    async def catch_up(self) -> bool:
        """Index the waiting messages for a short while, and return whether none is left."""

    async def find(self, scope: str, query: str, limit: int, before: int = 0) -> list[Match]:
        """Return the newest messages in this scope that have all of the query's words."""

    def has_words(self, text: str, query: str) -> bool:
        """Whether `find` would return a message with this text."""

    def excerpt(self, text: str, query: str, length: int) -> Excerpt:
        """Return the part of a text around its first match, on one line."""
