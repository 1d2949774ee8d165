"""Searches the audit log, and describes each call with its request, votes and result."""

import functools
from collections.abc import AsyncIterator, Sequence

import orjson

from sayso.runtime.audit import groups, reports
from sayso.runtime.audit.groups import Summary
from sayso.runtime.core.records import AuditGroup
from sayso.runtime.core.spreadsheet import Cell
from sayso.runtime.core.states import UNFINISHED
from sayso.runtime.core.values import Json
from sayso.runtime.people import identity
from sayso.runtime.ports.audit_search import AuditFilter, AuditIndex
from sayso.runtime.ports.store import Store, Tx

EXPORT_PAGE = 200
COLUMNS = (
    *("seq", "at", "kind", "person", "name", "tool", "text", "decision", "decidedBy"),
    *("deciderNames", "reasons", "grantedBy", "status", "runId", "entries", "facts"),
)


async def find(
    store: Store, index: AuditIndex, wanted: AuditFilter, before: int, limit: int
) -> list[Json]:
    """Describe the newest matching groups, newest first. The caller checks the viewer's rights."""
    found = await index.find(wanted, before, limit)
    return await store.read(lambda tx: _views(tx, wanted.tenant, found), in_thread=True)


async def export(
    store: Store, index: AuditIndex, wanted: AuditFilter
) -> AsyncIterator[Sequence[Sequence[Cell]]]:
    """Return the rows of `COLUMNS`, which are read a page at a time. A bad filter raises now."""

    async def pages(page: list[Json]) -> AsyncIterator[Sequence[Sequence[Cell]]]:
        while page:
            yield [_row(view) for view in page]
            page = await find(store, index, wanted, page[-1]["seq"], EXPORT_PAGE)

    return pages(await find(store, index, wanted, 0, EXPORT_PAGE))


def _views(tx: Tx, tenant: str, found: Sequence[AuditGroup]) -> list[Json]:
    loaded = zip(found, groups.load(tx, found), strict=True)
    summaries = {group.seq: groups.summarize(group.seq, each) for group, each in loaded if each}
    name_of = functools.cache(functools.partial(identity.name_of, tx, tenant))

    def view(seq: int, summary: Summary) -> Json:
        first = summary.first
        votes = [
            {
                "person": vote.entry.actor,
                "name": name_of(vote.entry.actor) or _name_on_card(tx, vote),
                "choice": vote.choice,
                "reason": vote.entry.text,
                "at": vote.entry.at,
                "counts": vote.counts,
            }
            for vote in summary.votes
        ]
        return {
            "seq": seq,
            "at": first.at,
            "kind": first.kind,
            "person": first.actor,
            "name": name_of(first.actor),
            "runId": summary.run_id,
            "tool": summary.tool,
            "text": summary.text,
            "decision": summary.decision,
            "votes": votes,
            "grantedBy": summary.granted_by,
            "status": _status(tx, summary),
            "entries": [reports.view(entry) for entry in summary.entries],
        }

    return [view(seq, summary) for seq, summary in summaries.items()]


def _status(tx: Tx, summary: Summary) -> str | None:
    """Return the call's status. The log alone cannot tell that a call is yet to start or end."""
    last = summary.entries[-1].kind
    if summary.status not in ("not_run", "unknown") or last in ("refusal", "result"):
        return summary.status
    if not any(status in UNFINISHED for status in tx.runs.pluck("status", id=summary.run_id)):
        return summary.status
    if summary.status == "not_run":
        return "waiting"
    return "running" if last in ("execution", "credential") else summary.status


def _name_on_card(tx: Tx, vote: groups.CastVote) -> str | None:
    """Return the name with which someone voted. An approver may never have sent a message."""
    stored = tx.decisions.pluck("votes", id=groups.facts_of(vote.entry).get("request"))
    own = (v for text in stored for v in orjson.loads(text) if v["person_id"] == vote.entry.actor)
    name = next((str(found["name"]) for found in own), None)
    return None if name == vote.entry.actor.partition(":")[2] else name


def _row(view: Json) -> list[Cell]:
    votes = [vote for vote in view["votes"] if vote["counts"]]
    first: Json = next((e for e in view["entries"] if e["seq"] == view["seq"]), {})
    cells = view | {
        "decidedBy": "; ".join(f"{vote['person']} ({vote['choice']})" for vote in votes),
        "deciderNames": "; ".join(vote["name"] or vote["person"] for vote in votes),
        "reasons": "; ".join(vote["reason"] for vote in votes if vote["reason"]),
        "entries": str([entry["seq"] for entry in view["entries"]]),
        "facts": orjson.dumps(first.get("facts", {})).decode(),
    }
    return [cells[name] for name in COLUMNS]
