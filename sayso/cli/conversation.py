"""One session, through the HTTP API, for a caller that blocks."""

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
    def __init__(self, runner: asyncio.Runner, remote: ApiClient, memo: Path) -> None:
        """`memo` is the file that names the terminal's last session."""
        self.session_id = ""  # Until the first message makes one.
        self._runner, self._remote, self._memo = runner, remote, memo
        self._seen = 0
        self._asked: str | None = None  # The request at which the events were last left.

    def remembered(self) -> str:
        return self._memo.read_text(errors="replace").strip() if self._memo.exists() else ""

    def switch(self, session_id: str) -> None:
        """Go to a session that exists or, with an empty id, to a new one."""
        if session_id:
            self._call("GET", f"{_path(session_id)}/messages?before=1")
        self.session_id, self._seen = session_id, 0
        self._memo.touch(mode=0o600)
        self._memo.write_text(session_id)

    def send(self, content: str | None, **more: object) -> Json:
        path = f"{_path(self.session_id or 'new')}/chat?stream=true&sse=async"
        run: Json = self._call("POST", path, {"content": content} | more)
        if not self.session_id:
            self.switch(run["sessionId"])
        return run

    def cancel(self, run: Json) -> None:
        with contextlib.suppress(Conflict):  # It ended by itself meanwhile.
            body = {"clientMessageId": run["clientMessageId"]}
            self._call("POST", f"{_path(self.session_id)}/cancel", body)

    def decide(self, request: Json, choice: str, body: Json) -> bool:
        """Whether that settled it."""
        if request["kind"] not in ("outcome", "change"):
            path = f"/api/v1/approvals/{request['approvalId']}/{choice}"
            return bool(self._call("POST", path, body)["status"] != "pending")
        run = self._call("POST", f"/api/v1/runs/{request['runId']}/recover", {"action": choice})
        return bool(run["approvalId"] != request["approvalId"])

    def run(self, run_id: str) -> Json:
        return dict(self._call("GET", f"/api/v1/runs/{run_id}"))

    def download(self, file: Json) -> bytes:
        return self._runner.run(self._remote.download(file["url"]))

    def pending(self) -> list[Json]:
        requests = self._call("GET", "/api/v1/approvals?status=pending")
        return [request for request in requests if request["sessionId"] == self.session_id]

    def last_message(self) -> Json | None:
        """The message that began the latest turn."""
        return next(reversed(self._beginnings()), None)

    def last_files(self) -> list[Json]:
        """Those of the latest turn that sent any."""
        runs = (self.run(first["runId"]) for first in reversed(self._beginnings()))
        return next((run["files"] for run in runs if run["files"]), [])

    def _beginnings(self) -> list[Json]:
        firsts: dict[str, Json] = {}
        if self.session_id:
            for message in self._call("GET", f"{_path(self.session_id)}/messages"):
                if message["role"] == "user":
                    firsts.setdefault(message["turnId"], message)
        return list(firsts.values())

    def follow(self, run_id: str, show: Callable[[str, Json], None], after: str | None) -> Json:
        """Show a run's events, from the settling of request `after`, until it ends or rests."""
        return self._runner.run(self._follow(run_id, show, after))

    async def _follow(
        self, run_id: str, show: Callable[[str, Json], None], after: str | None
    ) -> Json:
        path = f"{_path(self.session_id)}/sse/connect"
        # Any other request may have been settled among the events that were passed over.
        source = self._remote.events(path, 0 if after and after != self._asked else self._seen)
        async with contextlib.aclosing(source) as events:
            async for number, kind, data in events:
                if data["runId"] != run_id:
                    continue
                if after:
                    if kind == "approval_resolved" and data["approvalId"] == after:
                        after = None
                    continue
                self._seen, self._asked = number or self._seen, None
                show(kind, data)
                if kind in LAST_EVENTS and await self._still_holds(data):
                    self._asked = data["approvalId"]
                    return data
        raise Refused("The gateway has stopped. The turn goes on when it starts again.")

    async def _still_holds(self, run: Json) -> bool:
        """A rest that someone has ended since is no place to stop."""
        now = await self._remote.call("GET", f"/api/v1/runs/{run['runId']}")
        return all(now[key] == run[key] for key in ("status", "approvalId", "runVersion"))

    def _call(self, method: str, path: str, body: object = None) -> Any:
        return self._runner.run(self._remote.call(method, path, body))


def _path(session_id: str) -> str:
    return f"/v1/chatbot/{FIRST_AGENT}/sessions/{quote(session_id, safe='')}"
