"""Exports and imports sessions as JSON Lines. docs/operating.md describes the format."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, BinaryIO

import orjson
from pydantic import TypeAdapter, ValidationError

from sayso.runtime.core import records
from sayso.runtime.core.errors import Invalid, NotFound
from sayso.runtime.core.json_checks import has_more_values_than
from sayso.runtime.core.states import UNFINISHED, Status
from sayso.runtime.core.values import FIRST_AGENT
from sayso.runtime.ports.store import Above, Rows, Tx

FORMAT, VERSION = "sayso-sessions", 5
PAGE = 1000
MAX_LINE_BYTES = 64 * 2**20
MAX_LINE_VALUES = 4_000_000  # More than a model's longest reply can hold.
_KINDS: dict[str, TypeAdapter[Any]] = {
    "agent": TypeAdapter(records.Agent),
    "session": TypeAdapter(records.Session),
    "run": TypeAdapter(records.Run),
    "entry": TypeAdapter(records.Entry),
    "event": TypeAdapter(records.Event),
    "decision": TypeAdapter(records.Decision),
}


def export(tx: Tx, session_ids: Sequence[str] | None = None) -> Iterator[bytes]:
    """Return the lines of an export, lazily. An unknown session raises `NotFound` at once."""
    for session_id in session_ids or ():
        if not tx.sessions.count(id=session_id):
            raise NotFound(f"There is no session {session_id}.")
    return _lines(tx, {"id": tuple(session_ids)} if session_ids else {})


def _lines(tx: Tx, where: dict[str, Any]) -> Iterator[bytes]:
    yield orjson.dumps({"format": FORMAT, "version": VERSION}) + b"\n"
    count = 0
    for kind, record in _records(tx, where):
        count += 1
        if isinstance(record, records.Run):
            record.downstream_token = None
        yield b'{"%s":%s}\n' % (kind.encode(), _KINDS[kind].dump_json(record))
    yield orjson.dumps({"end": count}) + b"\n"  # This lets an import detect a truncated file.


def _records(tx: Tx, where: dict[str, Any]) -> Iterator[tuple[str, object]]:
    # The first agent is always included, so that it gets the first id in an empty store too.
    used = (FIRST_AGENT, *tx.sessions.distinct("agent_id", **where))
    yield from (("agent", agent) for agent in tx.agents.find(id=used, order="id"))
    for session_id in sorted(tx.sessions.distinct("id", **where)):
        yield "session", tx.sessions.get(id=session_id)
        for kind, rows, key in _parts(tx):
            yield from ((kind, record) for record in _paged(rows, key, session_id))


def _parts(tx: Tx) -> list[tuple[str, Rows[Any], str]]:
    """Return each kind of record in a session, with its table and its unique field."""
    return [
        ("run", tx.runs, "id"),
        ("entry", tx.entries, "seq"),
        ("event", tx.events, "seq"),
        ("decision", tx.decisions, "id"),
    ]


def _paged(rows: Rows[Any], key: str, session_id: str) -> Iterator[object]:
    after: dict[str, Any] = {}
    while page := rows.find(session_id=session_id, order=key, limit=PAGE, **after):
        yield from page
        after = {key: Above(getattr(page[-1], key))}


def import_(tx: Tx, file: BinaryIO) -> int:
    """Import a file, and return the number of sessions.

    Raises `Invalid` with the line number for a bad file. The caller must then roll back.
    """
    importer, number = _Importer(tx), 0
    while line := file.readline(MAX_LINE_BYTES + 1):
        number += 1
        try:
            if len(line) > MAX_LINE_BYTES:
                raise ValueError(f"it is over {MAX_LINE_BYTES // 2**20} MiB")
            if has_more_values_than(line, MAX_LINE_VALUES):
                raise ValueError(f"it holds over {MAX_LINE_VALUES:,} JSON values")
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                importer.read_line(orjson.loads(line))
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise Invalid(f"line {number}: {where}: {problem['msg']}.") from None
        except orjson.JSONDecodeError as error:
            raise Invalid(f"line {number}: it is not JSON in UTF-8 ({error.msg}).") from None
        except (ValueError, OverflowError) as error:
            raise Invalid(f"line {number}: {error}.") from None
    if not importer.ended:
        raise Invalid(
            f"line {number}: the file ends here without its last line, so it is cut short."
        )
    return importer.sessions


class _Importer:
    def __init__(self, tx: Tx) -> None:
        self.sessions, self.ended = 0, False
        self._tx, self._count = tx, -1
        self._parts = {kind: (rows, key) for kind, rows, key in _parts(tx)}
        self._agent_ids: dict[int, int] = {}
        self._session: records.Session | None = None

    def read_line(self, line: object) -> None:
        if self._count < 0:
            self._header(line)
        elif self.ended:
            raise ValueError("nothing may follow the last line")
        elif not isinstance(line, dict) or len(line) != 1 or not line.keys() <= {*_KINDS, "end"}:
            raise ValueError(f"it should be an object with one key, of: {', '.join(_KINDS)}, end")
        elif "end" in line:
            if line["end"] != self._count:
                raise ValueError(f"it counts {line['end']} records, but {self._count} came before")
            self.ended = True
        else:
            [(kind, fields)] = line.items()
            self._add(kind, _KINDS[kind].validate_python(fields, extra="forbid"))
        self._count += 1

    def _header(self, line: object) -> None:
        if not isinstance(line, dict) or line.get("format") != FORMAT:
            raise ValueError("this is not a file that `sayso export` wrote")
        if line.get("version") not in range(1, VERSION + 1):
            raise ValueError(
                f"its version is {line.get('version')}; this Sayso reads up to {VERSION}"
            )

    def _add(self, kind: str, record: Any) -> None:
        if kind == "agent":
            self._add_agent(record)
        elif kind == "session":
            self._add_session(record)
        else:
            self._add_part(kind, record)

    def _add_agent(self, agent: records.Agent) -> None:
        """Add an agent.

        If one with the same name exists, it is kept and gets the imported sessions.
        """
        agents = self._tx.agents
        if not agents.count(tenant=agent.tenant, name=agent.name):
            agents.add(agent)
        self._agent_ids[agent.id] = agents.find(tenant=agent.tenant, name=agent.name)[0].id

    def _add_session(self, session: records.Session) -> None:
        if self._tx.sessions.count(id=session.id):
            raise ValueError(f"the session {session.id} is already here")
        if not session.folder.replace("-", "").isalnum():
            raise ValueError("a session's folder is a name of letters, digits and hyphens")
        # If the session's agent was deleted, use 0, since its id may belong to another agent here.
        session = replace(session, agent_id=self._agent_ids.get(session.agent_id, 0))
        session.processes, session.indexed_entry = (), 0
        same = {"tenant": session.tenant, "conversation": session.conversation, "open": True}
        if session.conversation and self._tx.sessions.count(**same):
            session.open = False  # The chat already has an open session here.
        self._tx.sessions.add(session)
        self._session = session
        self.sessions += 1

    def _add_part(self, kind: str, record: Any) -> None:
        session, (rows, key) = self._session, self._parts[kind]
        if not session or (record.session_id, record.tenant) != (session.id, session.tenant):
            raise ValueError(f"this {kind} does not belong to the session before it")
        same = {key: getattr(record, key)} | ({"session_id": session.id} if key == "seq" else {})
        if rows.count(**same):
            raise ValueError(f"this {kind} is already here")
        last = {"entry": session.last_entry, "event": session.last_event}.get(kind)
        if last is not None and not 0 < record.seq <= last:
            raise ValueError(f"this {kind} lies beyond its session's last one")
        if kind == "entry" and (record.parent or 0) >= record.seq:
            raise ValueError("a branch can only go back")
        # The original may have continued since the export, so resuming it here could repeat its
        # work.
        if kind == "run" and record.status in UNFINISHED:
            why = "It was unfinished when it was exported."
            cleared = {"checkpoint": None, "pause_reason": None, "decision_id": None}
            record = replace(record, status=Status.CANCELLED, error=why, **cleared)
        if kind == "run":
            record.reserved = record.writes_in = None
        if kind == "decision" and record.status == "pending":
            record = replace(record, status="void")
        rows.add(record)
