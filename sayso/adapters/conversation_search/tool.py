"""The `search_conversations` tool, which finds only what everyone in the present chat may see."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from pydantic import Field

from sayso.adapters.conversation_search import words
from sayso.adapters.conversation_search.index import MessageIndex
from sayso.runtime.core.records import Entry, Run
from sayso.runtime.core.values import Address
from sayso.runtime.execution.chat_tools import ChatTool
from sayso.runtime.node.local import LocalNode
from sayso.runtime.ports import search
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.ports.tool import ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

CANDIDATES, RESULTS, EXCERPT_CHARACTERS = 40, 8, 600
_INCOMPLETE = "[Some conversations are still being indexed, and were not searched.]"


class SearchArguments(Arguments):
    query: str = Field(min_length=1, max_length=search.MAX_QUERY_CHARACTERS)


@dataclass(frozen=True, slots=True)
class _Hit:
    entry: Entry
    run: Run | None


class SearchConversations(ChatTool, TypedTool[SearchArguments]):
    needs_caller = True

    def __init__(self, index: MessageIndex, store: Store, node: LocalNode) -> None:
        about = "Search earlier conversations by keywords."
        super().__init__("search_conversations", about, SearchArguments, read_only=True)
        self._index, self._store, self._node = index, store, node

    async def call(self, arguments: SearchArguments, context: ToolContext) -> str:
        scope, group = await self._store.read(partial(_scope, context))
        if group and context.scheduled:
            await self.check_still_in(group, context)
        is_complete = await self._index.catch_up()
        entries = await self._index.find_closest(scope, arguments.query, CANDIDATES)
        hits: list[_Hit] = []
        for hit in await self._store.read(partial(_one_for_each_turn, entries, context.task_id)):
            if len(hits) < RESULTS and (group is None or await self._is_visible(hit, group)):
                hits.append(hit)
        parts = await asyncio.to_thread(lambda: [_describe(h, arguments.query) for h in hits])
        where = "this chat" if group else "this person's own messages"
        parts = parts or [f"Nothing in {where} has those words. No other chat can be searched."]
        return "\n\n".join(parts if is_complete else [*parts, _INCOMPLETE])

    async def _is_visible(self, hit: _Hit, group: Address) -> bool:
        """A chat may have private threads, and only its platform knows which those are."""
        if not (hit.run and (address := hit.run.address)):
            return False
        if address.thread in (None, group.thread):
            return True
        sender = self._node.senders.get(address.channel)
        return sender is not None and await sender.is_open_thread(address)


def _scope(context: ToolContext, tx: Tx) -> tuple[str, Address | None]:
    """Return the scope to search and, if the answer goes to a group, that group's address."""
    run = tx.runs.get(id=context.task_id)
    session = run and tx.sessions.get(id=run.session_id)
    if run and run.address and not run.address.private:
        return search.chat_scope(run.address), run.address
    if run and session and session.owner == run.sender_id:
        return search.private_scope(session, run.sender_id), None
    raise ToolError("Other people share this conversation, so nothing can be searched from here.")


def _one_for_each_turn(entries: Sequence[Entry], own_run_id: str, tx: Tx) -> list[_Hit]:
    best = {entry.run_id: entry for entry in reversed(entries) if entry.run_id != own_run_id}
    runs = {run.id: run for run in tx.runs.find(id=tuple(best))}
    return [_Hit(e, runs.get(e.run_id)) for e in entries if best.get(e.run_id) is e]


def _describe(hit: _Hit, query: str) -> str:
    """Show the matching message, with the question or the answer that goes with it."""
    message, run = hit.entry.message, hit.run
    asked, answered = "", ""
    if run:
        asked, answered = "" if run.schedule_id else run.content, run.answer
    if message.role == "user":
        asked = message.content
    else:
        answered = message.content
    speaker = run.sender.name if run else "Someone"
    lines = [f"[{datetime.fromtimestamp(hit.entry.created_at, UTC):%Y-%m-%d %H:%M} UTC]"]
    for name, text in ((speaker, asked.removeprefix(f"{speaker}: ")), ("You", answered)):
        lines += [f"{name}: {_excerpt(text, query)}"] if text else []
    return "\n".join(lines)


def _excerpt(text: str, query: str) -> str:
    return "".join(piece for piece, _ in words.excerpt(text, query, EXCERPT_CHARACTERS))
