"""A blocking client for one session of the HTTP API, used by `sayso chat`."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sayso.cli.api_client import ApiClient
from sayso.runtime.core.errors import Conflict, Refused
from sayso.runtime.core.records import LAST_EVENTS
from sayso.runtime.core.values import FIRST_AGENT, Json


class Conversation:
    def __init__(self, runner: asyncio.Runner, client: ApiClient, session_file: Path) -> None:
        """`session_file` stores the id of the terminal's last session."""
        self.session_id = ""  # Empty until the first message creates a session.
        self.workspace: str | None = None  # For new sessions. None means the agent's own choice.
        self._runner, self._client, self._session_file = runner, client, session_file
        self._seen = 0  # The id of the last event that was shown.
        self._stopped_at: str | None = None  # The id of the request at which `follow` last stopped.

    def last_session_id(self) -> str:
        if not self._session_file.exists():
            return ""
        return self._session_file.read_text(errors="replace").strip()

    def switch(self, session_id: str) -> None:
        """Switch to an existing session or, if the id is empty, to a new one."""
        if session_id:
            self._call("GET", f"{_path(session_id)}/messages?before=1")
        self.session_id, self._seen = session_id, 0
        self._session_file.touch(mode=0o600)
        self._session_file.write_text(session_id)

    def send(self, content: str | None, **more: object) -> Json:
        path = f"{_path(self.session_id or 'new')}/chat?stream=true&sse=async"
        workspace = None if self.session_id else self.workspace
        run: Json = self._call("POST", path, {"content": content, "workspace": workspace} | more)
        if not self.session_id:
            self.switch(run["sessionId"])
        return run

    def workspaces(self) -> list[str | None]:
        """Return the agent's workspaces, its default first. None is a conversation's own folder."""
        agent = self._call("GET", f"/api/v1/agents/{FIRST_AGENT}")
        return list(dict.fromkeys([agent["workspace"], *agent["workspaces"]]))

    def cancel(self, run: Json) -> None:
        with contextlib.suppress(Conflict):  # The run may have ended meanwhile.
            body = {"clientMessageId": run["clientMessageId"]}
            self._call("POST", f"{_path(self.session_id)}/cancel", body)

    def decide(self, request: Json, choice: str, body: Json) -> bool:
        """Vote on a request or edit it, and return whether that settled it."""
        if request["kind"] not in ("outcome", "change"):
            path = f"/api/v1/approvals/{request['approvalId']}/{choice}"
            after = self._call("POST", path, body)  # An edit returns the request that it made.
            return bool(
                after["status"] != "pending" or after["approvalId"] != request["approvalId"]
            )
        run = self._call("POST", f"/api/v1/runs/{request['runId']}/recover", {"action": choice})
        return bool(run["approvalId"] != request["approvalId"])

    def run(self, run_id: str) -> Json:
        return dict(self._call("GET", f"/api/v1/runs/{run_id}"))

    def download(self, file: Json) -> bytes:
        return self._runner.run(self._client.download(file["url"]))

    def pending(self) -> list[Json]:
        requests = self._call("GET", "/api/v1/approvals?status=pending")
        return [request for request in requests if request["sessionId"] == self.session_id]

    def connections(self) -> list[Json]:
        return list(self._call("GET", "/api/v1/connections"))

    def disconnect(self, service: str) -> None:
        self._call("DELETE", f"/api/v1/connections/{quote(service, safe='')}")

    def last_message(self) -> Json | None:
        """Return the message that began the latest turn."""
        return next(reversed(self._first_messages()), None)

    def last_files(self) -> list[Json]:
        """Return the files of the latest turn that sent any."""
        runs = (self.run(first["runId"]) for first in reversed(self._first_messages()))
        return next((run["files"] for run in runs if run["files"]), [])

    def _first_messages(self) -> list[Json]:
        """Return the first message of each turn, oldest first."""
        firsts: dict[str, Json] = {}
        if self.session_id:
            for message in self._call("GET", f"{_path(self.session_id)}/messages"):
                if message["role"] == "user":
                    firsts.setdefault(message["turnId"], message)
        return list(firsts.values())

    def follow(self, run_id: str, show: Callable[[str, Json], None], after: str | None) -> Json:
        """Show a run's events until it ends or is suspended, and return the run.

        If `after` is a request's id, the events up to that request's resolution are skipped.
        """
        return self._runner.run(self._follow(run_id, show, after))

    async def _follow(
        self, run_id: str, show: Callable[[str, Json], None], after: str | None
    ) -> Json:
        path = f"{_path(self.session_id)}/sse/connect"
        # Another request may have been resolved in an event that was skipped, so start over.
        source = self._client.events(path, 0 if after and after != self._stopped_at else self._seen)
        async with contextlib.aclosing(source) as events:
            async for number, kind, data in events:
                if data["runId"] != run_id:
                    continue
                if after:
                    if kind == "approval_resolved" and data["approvalId"] == after:
                        after = None
                    continue
                self._seen, self._stopped_at = number or self._seen, None
                show(kind, data)
                if kind in LAST_EVENTS and await self._is_current(data):
                    self._stopped_at = data["approvalId"]
                    return data
        raise Refused("The gateway has stopped. The turn goes on when it starts again.")

    async def _is_current(self, run: Json) -> bool:
        """Return whether the run is still in this state. Someone may have resumed it since."""
        now = await self._client.call("GET", f"/api/v1/runs/{run['runId']}")
        return all(now[key] == run[key] for key in ("status", "approvalId", "runVersion"))

    def _call(self, method: str, path: str, body: object = None) -> Any:
        return self._runner.run(self._client.call(method, path, body))


def _path(session_id: str) -> str:
    return f"/v1/chatbot/{FIRST_AGENT}/sessions/{quote(session_id, safe='')}"
