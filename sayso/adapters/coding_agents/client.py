"""Speaks the Agent Client Protocol with one process, and turns its messages into events."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, Literal, cast

import acp
from acp import schema
from pydantic import BaseModel, ValidationError

from sayso.adapters.coding_agents import translation
from sayso.adapters.coding_agents.events import Events
from sayso.adapters.coding_agents.transport import Lines
from sayso.adapters.tools.confinement import SANDBOX_WORKSPACE
from sayso.runtime.core.call_words import shorten
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import PlanStep
from sayso.runtime.core.values import Json
from sayso.runtime.ports import coding_process as port
from sayso.runtime.ports.coding_agents import CodingAgentFailed

# The protocol wants updates of an unknown kind ignored, but the library logs a traceback for each.
logging.getLogger("acp").setLevel(logging.CRITICAL)

# What the library raises if the agent answers with an error or with nonsense, or has gone.
ERRORS = (acp.RequestError, ValidationError, ConnectionError)
MAX_PLAN_STEPS, STEP_CHARACTERS, NOTICE_CHARACTERS, PRINTED_CHARACTERS = 30, 200, 500, 50_000
# Some agents report a call as running just before they ask for it.
_ASKING_SECONDS = 1
_STEP_STATUS: dict[str, Literal["pending", "running", "completed"]] = {
    "pending": "pending",
    "in_progress": "running",
    "completed": "completed",
}
_STOP_PROBLEMS = {
    "max_tokens": Text("The coding agent stopped at its model's limit of tokens."),
    "max_turn_requests": Text("The coding agent stopped at its own limit of model requests."),
    "refusal": Text("The coding agent's model refused to go on."),
    "cancelled": Text("The coding agent cancelled its turn."),
}


class Client:
    """It offers the agent no files and no terminal, so all that the agent does is sandboxed."""

    def __init__(self, lines: Lines, events: Events, mask: Callable[[str], str]) -> None:
        self.session_id = ""
        self._events, self._emit, self._mask = events, events.put, mask
        self._message_id: str | None = None
        self._calls: dict[str, Json] = {}  # All that is known of each unfinished call.
        self._asked: set[str] = set()
        self._agent = acp.connect_to_agent(
            cast(acp.Client, self), lines, use_unstable_protocol=True
        )

    async def open_session(self, earlier: str | None, mode: str | None, options: Json) -> bool:
        """Returns whether the `earlier` session could be resumed."""
        name = schema.Implementation(name="sayso", version="1")
        # Without this, an agent puts its own warnings into its model's answer.
        notices = schema.ClientSessionCapabilities(notices=schema.NoticeCapabilities())
        hello = await self._agent.initialize(
            acp.PROTOCOL_VERSION, schema.ClientCapabilities(session=notices), client_info=name
        )
        if hello.protocol_version != acp.PROTOCOL_VERSION:
            raise CodingAgentFailed(
                Text("It needs version {number} of the protocol.", number=hello.protocol_version)
            )
        where: Json = {"cwd": str(SANDBOX_WORKSPACE), "mcp_servers": [], **options}
        is_resumed = bool(earlier) and await self._resume(hello, {"session_id": earlier, **where})
        if earlier and is_resumed:
            self.session_id = earlier
        else:
            self.session_id = (await self._agent.new_session(**where)).session_id
        if mode:
            await self._agent.set_session_mode(session_id=self.session_id, mode_id=mode)
        return is_resumed

    async def prompt(self, text: str) -> port.TurnEnded:
        block = schema.TextContentBlock(type="text", text=text)
        answer = await self._agent.prompt(session_id=self.session_id, prompt=[block])
        return port.TurnEnded(_STOP_PROBLEMS.get(answer.stop_reason))

    async def cancel(self) -> None:
        await self._agent.cancel(session_id=self.session_id)

    async def close(self) -> None:
        await self._agent.close()

    async def session_update(self, session_id: str, update: Any, **_: Any) -> None:
        if not self._events.is_open:  # Loading a session replays its history.
            return
        match update:
            case schema.AgentMessageChunk(content=schema.TextContentBlock(text=text)) if text:
                before, self._message_id = self._message_id, update.message_id
                self._emit(port.Said(text, starts_message=before != self._message_id))
            case schema.AgentThoughtChunk(content=schema.TextContentBlock(text=text)) if text:
                self._emit(port.Thought(text))
            case schema.SessionUpdateNotice(severity="warning" | "error"):
                text = ": ".join(filter(None, (update.title, update.description)))
                self._emit(port.Warned(shorten(self._mask(text), NOTICE_CHARACTERS)))
            case schema.AgentPlanUpdate(entries=entries) if entries:
                self._emit(port.Planned(tuple(map(self._plan_step, entries[:MAX_PLAN_STEPS]))))
            case schema.ToolCallStart() | schema.ToolCallProgress():
                self._update_call(update)

    async def request_permission(
        self,
        session_id: str,
        tool_call: schema.ToolCallUpdate,
        options: list[schema.PermissionOption],
        **_: Any,
    ) -> schema.RequestPermissionResponse:
        """Only the option for this one call is ever chosen, so that the agent asks again.

        A request is refused only when the agent's turn is cancelled. It learns why in the next one.
        """
        once = next((option.option_id for option in options if option.kind == "allow_once"), None)
        call, allowed = self._merge(tool_call), asyncio.Future[bool]()
        self._asked.add(tool_call.tool_call_id)
        if once is not None:
            self._emit(port.PermissionRequest(translation.describe(call), allowed))
            if await allowed:
                chosen = schema.AllowedOutcome(outcome="selected", option_id=once)
                return schema.RequestPermissionResponse(outcome=chosen)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))

    async def _resume(self, hello: schema.InitializeResponse, arguments: Json) -> bool:
        can = hello.agent_capabilities or schema.AgentCapabilities()
        try:
            if can.session_capabilities and can.session_capabilities.resume:
                await self._agent.resume_session(**arguments)
            elif can.load_session:
                await self._agent.load_session(**arguments)
            else:
                return False
        except acp.RequestError:  # It has lost the session.
            return False
        return True

    def _update_call(self, update: schema.ToolCallStart | schema.ToolCallProgress) -> None:
        key = update.tool_call_id
        if isinstance(update, schema.ToolCallProgress) and key not in self._calls:
            return  # The call has ended.
        if update.status in ("completed", "failed"):
            before = self._calls.get(key, {})
            call = self._merge(update)
            del self._calls[key]
            self._asked.discard(key)
            # The last update replaces the content, which may have been a diff, with the result.
            described = translation.describe(
                call | {"content": before.get("content", ())} if before else call
            )
            self._emit(port.CallEnded(described, translation.outcome_of(call)))
            return
        was_running = self._calls.get(key, {}).get("status") == "in_progress"
        self._merge(update)
        if update.status == "in_progress" and not was_running:
            asyncio.get_running_loop().call_later(_ASKING_SECONDS, self._report_running, key)

    def _report_running(self, key: str) -> None:
        if key in self._calls and key not in self._asked:
            self._emit(port.CallRunning(translation.describe(self._calls[key])))

    def _plan_step(self, entry: schema.PlanEntry) -> PlanStep:
        text = shorten(self._mask(entry.content), STEP_CHARACTERS)
        return PlanStep(text, _STEP_STATUS[entry.status])

    def _merge(self, update: BaseModel) -> Json:
        fields = update.model_dump(mode="json", by_alias=True, exclude_none=True)
        key = fields["toolCallId"]
        known = self._calls.get(key, {})
        printed = known.get(translation.PRINTED, "") + translation.printed(fields)
        self._calls[key] = known | fields | {translation.PRINTED: printed[-PRINTED_CHARACTERS:]}
        return self._calls[key]


def describe_error(error: BaseException, mask: Callable[[str], str]) -> Text:
    if not isinstance(error, acp.RequestError):
        return Text("Its answer does not follow the Agent Client Protocol.")
    details = error.data.get("details") if isinstance(error.data, dict) else error.data
    text = f"{error}: {details}" if details and str(details) not in str(error) else str(error)
    return Text("It reported an error: “{text}”", text=shorten(mask(text), NOTICE_CHARACTERS))
