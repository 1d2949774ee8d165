"""The Python API, which runs Sayso inside another asyncio program.

Only the names that the `sayso` package exports are public.
"""

import contextlib
import logging
import sys
import traceback
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import orjson

from sayso import app, config
from sayso.adapters.store.database import UnusableDatabase
from sayso.channels.port import Channel
from sayso.config import loader
from sayso.config.tool_secrets import secrets_for
from sayso.datadir import CannotStart
from sayso.runtime.admin import agents, tokens
from sayso.runtime.approvals import connect_links, private_messages
from sayso.runtime.core import records, views
from sayso.runtime.core.errors import Conflict, Invalid, NotFound
from sayso.runtime.core.secrets import Secrets
from sayso.runtime.core.values import FIRST_AGENT, OPERATOR, WEB, Json, Person, Role, fix_surrogates
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import lookup
from sayso.runtime.runs.submissions import Submission
from sayso.wiring import extensions
from sayso.wiring.guard import BadRule
from sayso.wiring.startup_messages import greet, is_watched

Choice = Literal["approve", "deny", "answer", "retry", "done", "continue", "abandon"]


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """The work on one message, as it was when it was read."""

    id: str
    session_id: str
    status: str  # As in the HTTP API: QUEUED, RUNNING, PAUSED, COMPLETED, FAILED, CANCELLED…
    answer: str | None
    error: str | None
    approval_id: str | None  # The approval that the run waits for, if any.


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """An event of a run. `type` and `data` are the same as in the HTTP API's event streams."""

    id: int | None  # None for an event that is not stored, such as a piece of streamed text.
    type: str
    data: dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    """A request from a run for a person's decision."""

    id: str
    run_id: str
    kind: str  # call, plan, question, budget, connect, outcome or change
    tool: str | None
    arguments: dict[str, Any]
    reason: str
    asked_by: str
    expires_at: datetime


class Agent:
    """An agent, as one user talks to it. Get one from `Gateway.agent`.

    Each method returns, or its stream ends, when the run has ended or waits for a person.
    """

    def __init__(self, gateway: "Gateway", agent: str | int, user: str | None) -> None:
        self._gateway, self._agent, self._user = gateway, agent, user

    async def chat(self, message: str, conversation: str | None = None) -> Run:
        """Send a message, and wait for its run."""
        return await self._gateway.wait((await self._send(message, conversation)).id)

    async def chat_stream(
        self, message: str, conversation: str | None = None
    ) -> AsyncGenerator[Event, None]:
        """Send a message, and yield its run's events."""
        run = await self._send(message, conversation)
        async with contextlib.aclosing(self._gateway.events(run.id)) as events:
            async for event in events:
                yield event

    async def execute(self, goal: str, conversation: str | None = None) -> Run:
        """The same as `chat`, because each type of agent decides for itself whether to plan."""
        return await self.chat(goal, conversation)

    async def chat_with_replay(self, approval_id: str, *, by: str | None = None) -> Run:
        """Approve a call, as the admin or as the approver `by`, and wait for its run.

        The stored call runs, and the model is not asked for it again.
        """
        run_id, _ = await self._approve(approval_id, by)
        return await self._gateway.wait(run_id)

    async def chat_with_replay_stream(
        self, approval_id: str, *, by: str | None = None
    ) -> AsyncGenerator[Event, None]:
        """Like `chat_with_replay`, but yield the run's events from the approval on."""
        run_id, seen = await self._approve(approval_id, by)
        async with contextlib.aclosing(self._gateway.events(run_id, after=seen)) as events:
            async for event in events:
                yield event

    async def _send(self, message: str, conversation: str | None) -> Run:
        return await self._gateway.send(
            message, conversation=conversation, agent=self._agent, user=self._user
        )

    async def _approve(self, approval_id: str, by: str | None) -> tuple[str, int]:
        """Approve a call. Return the run's id and the id of the last event before the approval."""

        def find(tx: Tx) -> tuple[str, int]:
            decision = lookup.decision(tx, OPERATOR, approval_id)
            session = lookup.session(tx, OPERATOR, decision.session_id)
            if not agents.get(tx, OPERATOR, session.agent_id).is_named(self._agent):
                raise NotFound("This agent made no such request.")
            return decision.run_id, session.last_event

        found = await self._gateway._engine.read(find)
        await self._gateway.decide(approval_id, "approve", by=by)
        return found


class Gateway:
    """A running Sayso gateway. Get one from `start`.

    A method raises `Refused` if it rejects the request, and `StoreUnavailable` if the database
    cannot be written at the moment. Nothing has then changed, unless the connection to PostgreSQL
    was lost during a commit. Pass `message_id` to `send`, so that repeating the call is safe.
    """

    def __init__(self, running: app.Gateway) -> None:
        self.url = running.url  # The address of the console and the HTTP API, if they are served.
        self._running_engine: Engine | None = running.engine

    def agent(self, agent: str | int = FIRST_AGENT, *, user: str | None = None) -> Agent:
        """Return an agent, by name or id, for this user to talk to. The default is the admin."""
        return Agent(self, agent, user)

    async def send(
        self,
        text: str,
        *,
        conversation: str | None = None,
        agent: str | int = FIRST_AGENT,
        user: str | None = None,
        message_id: str | None = None,
    ) -> Run:
        """Store a message and return its queued run. After that, a crash cannot lose it.

        `conversation` is any name that you choose: a user's messages with the same name share their
        history. Without `user`, the sender is the admin. A repeated `message_id` returns the first
        message's run.
        """
        submission = Submission(
            sender=_person(user, "member"),
            agent=agent,
            content=fix_surrogates(text),
            conversation=conversation,
            client_message_id=message_id,
        )
        return _public_run(await self._engine.submit_local(submission))

    async def wait(self, run_id: str) -> Run:
        """Wait until the run has ended or waits for a person, and return it."""
        return _public_run(await self._engine.streams.result(await self._get_run(run_id)))

    async def events(self, run_id: str, *, after: int | None = None) -> AsyncGenerator[Event, None]:
        """Yield a run's events, from its start or `after` an event's id, until it ends or waits."""
        events = self._engine.streams.turn(await self._get_run(run_id), after)
        async with contextlib.aclosing(events):
            async for event in events:
                yield Event(
                    id=event.seq or None, type=event.type, data=_deep_copy(views.event(event))
                )

    async def cancel(self, run_id: str) -> Run:
        """Stop a run, and withdraw its pending approvals."""
        run = await self._get_run(run_id)
        return _public_run(
            await self._engine.cancel(run.session_id, OPERATOR, run.client_message_id)
        )

    async def approvals(self) -> list[Approval]:
        """List the pending approvals from all channels, oldest first."""
        found = await self._engine.read(lambda tx: lookup.decisions(tx, OPERATOR, "pending"))
        return [_public_approval(decision) for decision in found]

    async def decide(
        self, approval_id: str, choice: Choice, text: str = "", *, by: str | None = None
    ) -> None:
        """Vote, as the admin or as the approver `by`. `text` is a reason, or a question's answer.

        The guard's rules still apply: if a rule needs a quorum, the run waits for the other votes.
        """
        if choice not in get_args(Choice):
            raise Invalid(f"The choice should be one of: {', '.join(get_args(Choice))}.")
        await self._engine.decide(
            approval_id, _person(by, "approver"), choice, fix_surrogates(text)
        )

    async def connect_link(self, approval_id: str) -> str:
        """Return the link for a `connect` request. Show it only to the request's `asked_by`."""
        found = await self._engine.read(lambda tx: lookup.decision(tx, OPERATOR, approval_id))
        if (found.kind, found.status) != ("connect", "pending"):
            raise Conflict("That request does not wait for a sign-in.")
        return connect_links.link(self._engine.config, found)

    async def private_messages(self, user: str | None = None) -> list[str]:
        """Return what tools have sent to this user alone in the last seven days, newest first."""
        person, cipher = _person(user, "member"), self._engine.config.cipher
        kept = await self._engine.read(lambda tx: private_messages.kept_for(tx, person, cipher))
        return [message["text"] for message in kept]

    @property
    def _engine(self) -> Engine:
        if self._running_engine is None:
            raise Conflict("This gateway has stopped. Use it inside its `async with`.")
        return self._running_engine

    async def _get_run(self, run_id: str) -> records.Run:
        return await self._engine.read(lambda tx: lookup.run(tx, OPERATOR, run_id))


@contextlib.asynccontextmanager
async def start(
    settings: str | PathLike[str] | Mapping[str, Any] | None = None,
    *,
    tools: Iterable[Callable[..., Any]] = (),
    channels: Mapping[str, type[Channel]] | None = None,
    http: bool = False,
    say: Callable[[str], None] | None = None,
) -> AsyncGenerator[Gateway, None]:
    """Run Sayso for the duration of an `async with` block.

    `settings` is the path of a settings file, or a dict with the same contents. By default the
    settings are found as `sayso serve` finds them. `tools` are functions decorated with
    `@sayso.tool`. `channels` maps more values of a channel's `type` to their classes. `http` serves
    the console and the HTTP API. `say` receives the messages that are printed at start-up.

    Raises `SettingsError` or `CannotStart`.
    """
    if isinstance(settings, Mapping):
        loaded = loader.from_table(settings, channels)
    else:
        loaded = config.load(None if settings is None else Path(settings), channels=channels)
    guest = app.HostOptions(extensions.program_tools(tools), http)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(_masked_logs(secrets := secrets_for(loaded)))
        starting = app.running(loaded, secrets, say or (lambda _: None), guest)
        try:
            running = await stack.enter_async_context(starting)
        except BadRule as error:
            raise config.SettingsError(str(error)) from None
        except UnusableDatabase as error:
            raise CannotStart(str(error)) from None
        if say:
            watched = is_watched(sys.stdout)
            await greet(running.engine, running.settings, running.url, say, watched=watched)
        gateway = Gateway(running)
        try:
            yield gateway
        finally:
            gateway._running_engine = None


@contextlib.contextmanager
def _masked_logs(secrets: Secrets) -> Iterator[None]:
    """Mask secrets in log records as they are created, since the host program owns the handlers."""
    make_record = logging.getLogRecordFactory()

    def make_masked(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        # A bad format string is left for the log handler to report.
        with contextlib.suppress(TypeError, ValueError, KeyError):
            if (masked := secrets.mask(text := record.getMessage())) != text:
                record.msg, record.args = masked, None
        if record.exc_info and record.exc_info[1]:
            text = "".join(traceback.format_exception(record.exc_info[1])).rstrip()
            if (masked := secrets.mask(text)) != text:
                record.exc_info, record.exc_text = None, masked
        return record

    logging.setLogRecordFactory(make_masked)
    try:
        yield
    finally:
        if logging.getLogRecordFactory() is make_masked:
            logging.setLogRecordFactory(make_record)


def _person(name: str | None, role: Role) -> Person:
    if name is None:
        return OPERATOR
    if name == OPERATOR.user or not tokens.NAME.fullmatch(name):
        raise Invalid("A user's name is up to 100 letters, digits and .@+-_, and is not admin.")
    return Person(WEB, name, name, role)


def _deep_copy(data: Json) -> Json:
    """Copy data, so that the caller cannot change an object that the engine still uses."""
    return dict(orjson.loads(orjson.dumps(data)))


def _public_run(run: records.Run) -> Run:
    return Run(
        id=run.id,
        session_id=run.session_id,
        status=run.status.value,
        answer=run.answer,
        error=run.error,
        approval_id=run.decision_id,
    )


def _public_approval(decision: records.Decision) -> Approval:
    return Approval(
        id=decision.id,
        run_id=decision.run_id,
        kind=decision.kind,
        tool=decision.call.tool if decision.call else None,
        arguments=_deep_copy(decision.call.arguments) if decision.call else {},
        reason=decision.reason,
        asked_by=decision.asker.id,
        expires_at=datetime.fromtimestamp(decision.expires_at, UTC),
    )
