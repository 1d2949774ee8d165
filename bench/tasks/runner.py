"""Gives one task to a gateway over the HTTP API, and judges the outcome."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from datetime import datetime

from bench.tasks import approver, folders
from bench.tasks.approver import Json
from bench.tasks.gateway import Gateway
from bench.tasks.judging import Outcome, Schedule, Task

SESSIONS = "/v1/chatbot/1/sessions"
LAST_EVENTS = {"complete", "error", "cancel"}

Event = tuple[str, Json]  # An event's type and its data.


@dataclass(frozen=True, kw_only=True)
class Result:
    task: Task
    failure: str | None
    cut_short: str | None  # Why the run did not end by itself with an answer.
    events: list[Event]
    seconds: float

    @property
    def approvals(self) -> int:
        """The number of calls that a person had to decide."""
        requests = events_of(self.events, "approval_required")
        return sum(request["kind"] == "call" for request in requests)

    @property
    def requests(self) -> int:
        return len(events_of(self.events, "model_call"))

    def tokens(self, key: str) -> int:
        return sum(call["usage"][key] for call in events_of(self.events, "model_call"))


def events_of(events: list[Event], wanted: str) -> list[Json]:
    return [data for kind, data in events if kind == wanted]


async def attempt(gateway: Gateway, task: Task, time_limit: float) -> Result:
    message, folder = {"content": task.message}, gateway.real_folder(task.kind)
    if task.kind != "own":
        message["workspace"] = task.kind
        folders.fill(folder, task.files)
    if task.kind == "copy":
        folders.make_repository(folder)

    began = time.monotonic()
    run = await gateway.call("POST", f"{SESSIONS}/new/chat?stream=true&sse=async", message)
    following = asyncio.create_task(_follow(gateway, task, run))
    try:
        in_time, _ = await asyncio.wait([following], timeout=time_limit)
        seconds = time.monotonic() - began
        # The answer is a 409 if nothing is left to stop.
        await gateway.http.post(f"{SESSIONS}/{run['sessionId']}/cancel", json={})
        events = await following
    finally:
        following.cancel()

    run = await gateway.call("GET", f"/api/v1/runs/{run['runId']}")
    requests = events_of(events, "approval_required")
    outcome = Outcome(
        answer=run["content"],
        files=folders.read(folder),
        branches=folders.read_branches(folder) if task.kind == "copy" else (),
        schedules=await _take_schedules(gateway),
        facts=await _take_facts(gateway),
        tools_called=[call["tool"] for call in events_of(events, "tool_call_start")],
        denied_diffs=[
            request["diff"] or ""
            for request in requests
            if task.denies_apply and request["tool"] == "apply_changes"
        ],
    )
    return Result(
        task=task,
        failure=task.failure(outcome),
        cut_short=_why_cut_short(run) if in_time else "it ran out of time",
        events=events,
        seconds=seconds,
    )


async def _follow(gateway: Gateway, task: Task, run: Json) -> list[Event]:
    """Collect the session's events until the run ends, and decide each approval request."""
    events = []
    async with aclosing(_stored_events(gateway, run["sessionId"])) as stream:
        async for kind, data in stream:
            events.append((kind, data))
            if kind == "approval_required":
                choice, body = approver.decide(data, task)
                route = f"/api/v1/approvals/{data['approvalId']}/{choice}"
                response = await gateway.http.post(route, json=body)
                if response.status_code != 409:  # The time limit may have just ended the run.
                    response.raise_for_status()
            elif kind in LAST_EVENTS and data["runId"] == run["runId"]:
                return events
    raise RuntimeError("The gateway closed the event stream before the run ended.")


async def _stored_events(gateway: Gateway, session_id: str) -> AsyncGenerator[Event, None]:
    async with gateway.http.stream("GET", f"{SESSIONS}/{session_id}/trace") as response:
        response.raise_for_status()
        kind, unfinished = "", b""
        # Lines are split as bytes, because text would also be split at Unicode's line separators.
        async for chunk in response.aiter_bytes():
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            for name, _, value in (line.partition(b": ") for line in lines):
                if name == b"event":
                    kind = value.decode()
                elif name == b"data":
                    yield kind, json.loads(value)


def _why_cut_short(run: Json) -> str | None:
    if run["finishReason"] == "MAX_ITERATIONS_REACHED":
        return "it ran out of rounds"
    return str(run["error"]) if run["error"] else None


async def _take_schedules(gateway: Gateway) -> list[Schedule]:
    """Read the schedules and delete them, so that none runs during a later task."""
    schedules = []
    for stored in await gateway.call("GET", "/api/v1/schedules"):
        await gateway.call("DELETE", f"/api/v1/schedules/{stored['scheduleId']}")
        created = datetime.fromisoformat(stored["createdAt"])
        due = datetime.fromisoformat(stored["nextAt"]) if stored["nextAt"] else created
        delay = (due - created).total_seconds()
        schedules.append(
            Schedule(prompt=stored["prompt"], delay=delay, repeats=bool(stored["cron"]))
        )
    return schedules


async def _take_facts(gateway: Gateway) -> list[str]:
    """Read the remembered facts and delete them, so that no later task sees them."""
    facts = [stored["fact"] for stored in await gateway.call("GET", "/api/v1/memory")]
    if facts:
        await gateway.call("DELETE", "/api/v1/memory/all")
    return facts
