"""One tool of an MCP server, behind the runtime's `Tool` interface."""

import contextlib
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import httpx2
import mcp_types as types
from mcp.client.oauth import OAuthError
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from referencing.exceptions import Unresolvable

from sayso.adapters.mcp import results
from sayso.adapters.mcp.http import forwarded_token
from sayso.adapters.mcp.tool_list import Definition
from sayso.adapters.mcp.transport import describe_error
from sayso.runtime.core.values import Json, Person
from sayso.runtime.ports.tool import (
    CallInfo,
    NotRun,
    Result,
    Tool,
    ToolContext,
    ToolError,
    ToolSpec,
)

MAX_FAULTS = 5


@dataclass(frozen=True, slots=True)
class McpSettings:
    """The settings of one MCP server."""

    name: str
    tools: tuple[str, ...]  # Glob patterns over the server's own tool names.
    tenants: frozenset[str]
    trust_hints: bool
    forward_token: bool
    timeout: float
    start_timeout: float
    local: bool  # Whether Sayso starts the server, which then shares Sayso's file system.


# Calls a tool with its arguments and the request's metadata, for a person.
Caller = Callable[["McpTool", Json, Any, Person], Awaitable[types.CallToolResult]]


class McpTool(Tool):
    added = True

    def __init__(self, definition: Definition, settings: McpSettings, call: Caller) -> None:
        self.definition, self._settings, self._call = definition, settings, call
        self.timeout, self.tenants = settings.timeout, settings.tenants
        read_only = settings.trust_hints and definition.read_only
        self.spec = ToolSpec(
            f"{settings.name}__{definition.name}",
            definition.description,
            definition.schema,
            read_only,
            repeatable=read_only or (settings.trust_hints and definition.idempotent),
        )

    def briefing(self, context: ToolContext) -> str:
        if not self._settings.local:
            return ""
        return f"MCP tools need full paths. For them, the workspace is {context.workspace}"

    def describe_call(self, arguments: Json, context: ToolContext) -> CallInfo:
        # Guard rules must also see the default values that the server would fill in.
        described = self.spec.parameters.get("properties", {}).items()
        defaults = {k: v["default"] for k, v in described if isinstance(v, dict) and "default" in v}
        # A required argument may have a default too.
        required = self.spec.parameters.get("required", ())
        with_defaults = {name: defaults[name] for name in required if name in defaults} | arguments
        faults = []
        # A regular expression that only JavaScript can read is left for the server to check.
        with contextlib.suppress(re.error):
            try:
                for fault in self.definition.validator.iter_errors(with_defaults):
                    faults.append(f"at {fault.json_path}, {context.mask(fault.message)[:300]}")
                    if len(faults) == MAX_FAULTS:
                        break
            except (Unresolvable, RecursionError):
                why = "The tool's schema has a $ref that leads outside it, or in a circle."
                raise ToolError(f"{why} The call did not run.") from None
        if faults:
            raise ToolError(f"Invalid arguments: {'; '.join(faults)}. The call did not run.")
        return CallInfo(defaults | arguments)

    async def run(self, arguments: Json, context: ToolContext) -> Result:
        meta = {
            "sayso/sessionId": context.session_id,
            "sayso/agentId": context.agent_id,
            "sayso/userId": context.person.id,
            "sayso/tenant": context.person.tenant,
        }
        if token := context.downstream_token if self._settings.forward_token else None:
            meta["sayso/downstreamToken"] = token
        reset_token = forwarded_token.set(token)
        try:
            answer = await self._call(self, arguments, meta, context.person)
        except (MCPError, OAuthError, ValueError) as error:
            raise self._failure(error) from None
        finally:
            forwarded_token.reset(reset_token)
        result = await results.convert(self._settings.name, answer, context)
        if answer.is_error:
            raise ToolError(result.text)
        return result

    def _failure(self, error: Exception) -> ToolError:
        """Convert an SDK error. The text says that the call did not run only if that is certain."""
        name, not_run = self._settings.name, "The call did not run."
        server = f"The MCP server {name}"
        if isinstance(error, OAuthError):
            fix = f"An admin may need to run `sayso mcp login {name}`"
            return NotRun(f"{server} did not let us in: {describe_error(error)}. {fix}. {not_run}")
        if isinstance(error, SessionNotFoundError):
            text = f"{server} had forgotten our session. {not_run} It can be made again."
            return NotRun(text, transient=True)
        if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return NotRun(f"{server} cannot be reached. {not_run}", transient=True)
        if isinstance(error, ConnectionClosedError):
            text = f"The connection to the MCP server {name} broke during the call."
            return self.broke_off(text, transient=True)
        if not isinstance(error, MCPError):
            return self.broke_off(f"{server} gave an answer that is not valid MCP.")
        if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND):
            return ToolError(f"{server} refused the call: {error}")
        return self.broke_off(f"{server} failed: {str(error).rstrip('.')}.")
