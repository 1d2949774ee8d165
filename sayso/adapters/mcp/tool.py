"""One tool of a server, as the guard and the journal see it."""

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
from sayso.adapters.mcp.http import forwarded
from sayso.adapters.mcp.tool_list import Definition
from sayso.adapters.mcp.transport import said
from sayso.runtime.core.values import Json
from sayso.runtime.ports.tool import CallInfo, Result, Tool, ToolContext, ToolError, ToolSpec

MAX_FAULTS = 5


@dataclass(frozen=True, slots=True)
class Terms:
    """What the settings say of one server."""

    name: str
    tools: tuple[str, ...]  # Globs over its own names for them.
    tenants: frozenset[str]
    trust_hints: bool
    forward_token: bool
    timeout: float
    start_timeout: float
    local: bool  # We start it, so it shares our disk.


Caller = Callable[["McpTool", Json, Any], Awaitable[types.CallToolResult]]  # Arguments, then meta.


class McpTool(Tool):
    added = True

    def __init__(self, definition: Definition, terms: Terms, call: Caller) -> None:
        self.definition, self._terms, self._call = definition, terms, call
        self.timeout, self.tenants = terms.timeout, terms.tenants
        read_only = terms.trust_hints and definition.read_only
        self.spec = ToolSpec(
            f"{terms.name}__{definition.name}",
            definition.description,
            definition.schema,
            read_only,
            repeatable=read_only or (terms.trust_hints and definition.idempotent),
        )

    def briefing(self, context: ToolContext) -> str:
        if not self._terms.local:
            return ""
        return f"MCP tools need full paths. For them, the workspace is {context.workspace}"

    def describe_call(self, arguments: Json, context: ToolContext) -> CallInfo:
        # A rule about a value must also hold where the server would fill it in.
        described = self.spec.parameters.get("properties", {}).items()
        defaults = {k: v["default"] for k, v in described if isinstance(v, dict) and "default" in v}
        required = self.spec.parameters.get("required", ())  # Some that have a default are too.
        whole = {name: defaults[name] for name in required if name in defaults} | arguments
        faults = []
        # A pattern that only JavaScript can read is left to the server.
        with contextlib.suppress(re.error):
            try:
                for fault in self.definition.validator.iter_errors(whole):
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
        if token := context.downstream_token if self._terms.forward_token else None:
            meta["sayso/downstreamToken"] = token
        earlier = forwarded.set(token)
        try:
            answer = await self._call(self, arguments, meta)
        except (MCPError, OAuthError, ValueError) as error:
            raise self._failure(error) from None
        finally:
            forwarded.reset(earlier)
        result = await results.convert(self._terms.name, answer, context)
        if answer.is_error:
            raise ToolError(result.text)
        return result

    def _failure(self, error: Exception) -> ToolError:
        """It says that the call did not run only where that is certain."""
        name, not_run = self._terms.name, "The call did not run."
        server = f"The MCP server {name}"
        unknown = (
            "" if self.spec.read_only else " Its outcome is unknown: it may have taken effect."
        )
        if isinstance(error, OAuthError):
            fix = f"An admin may need to run `sayso mcp login {name}`"
            return ToolError(f"{server} did not let us in: {said(error)}. {fix}. {not_run}")
        if isinstance(error, SessionNotFoundError):
            text = f"{server} had forgotten our session. {not_run} It can be made again."
            return ToolError(text, transient=True)
        if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return ToolError(f"{server} cannot be reached. {not_run}", transient=True)
        if isinstance(error, ConnectionClosedError):
            text = f"The connection to the MCP server {name} broke during the call.{unknown}"
            return ToolError(text, transient=True)
        if not isinstance(error, MCPError):
            return ToolError(f"{server} gave an answer that is not valid MCP.{unknown}")
        if error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND):
            return ToolError(f"{server} refused the call: {error}")
        return ToolError(f"{server} failed: {str(error).rstrip('.')}.{unknown}")
