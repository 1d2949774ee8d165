"""An MCP server that each person uses with their own account, after signing in by OAuth."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import httpx2
import mcp_types as types
from mcp import Client
from mcp.client import oauth
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from sayso.adapters.mcp import tool_list
from sayso.adapters.mcp.oauth import OAuthClient, TokenMasks, find_challenge
from sayso.adapters.mcp.personal_store import PersonalStore
from sayso.adapters.mcp.personal_tools import ConnectTool, ToolLists
from sayso.adapters.mcp.pool import MAX_OPEN, PooledSession, SessionPool
from sayso.adapters.mcp.server import source
from sayso.adapters.mcp.tool import McpSettings, McpTool
from sayso.adapters.mcp.transport import Endpoint, describe_error, root_cause
from sayso.runtime.approvals import private_messages
from sayso.runtime.core.encryption import WrongKey
from sayso.runtime.core.errors import Conflict, Refused
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.records import Decision, PersonalSecret
from sayso.runtime.core.values import Json, Person
from sayso.runtime.engine import Engine
from sayso.runtime.ports.personal import SignInStart
from sayso.runtime.ports.store import Tx
from sayso.runtime.ports.tool import NotRun, SignInRequired, Tool, ToolError
from sayso.runtime.tools.toolbox import SourceStatus
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

RELIST_SECONDS = 60  # A call first fetches the person's tools again, if the list is older.
STOP_SECONDS = 5  # How long shutdown waits for revocations.
_CHALLENGE = "challenge"  # The kind of note that holds what the server asked for when it refused.


class PersonalServer:
    """Implements `PersonalService`. It contacts the server only when someone needs it."""

    def __init__(
        self,
        settings: McpSettings,
        client: OAuthClient,
        endpoint: Callable[[httpx2.Auth], Endpoint],
        engine: Engine,
        gateway_url: str,
    ) -> None:
        self.name, self.tenants, self.gateway_url = settings.name, settings.tenants, gateway_url
        self.host = httpx2.URL(client.url).netloc.decode()
        self.connect_tool: Tool = ConnectTool(settings, self._fetch_tools, has_tools=False)
        self.pool = SessionPool(settings.start_timeout)
        self._used_connect_tool = ConnectTool(settings, self._fetch_tools, has_tools=True)
        self._settings, self._client, self._endpoint, self._engine = (
            settings,
            client,
            endpoint,
            engine,
        )
        self._lists = ToolLists(settings, client.url, self._call)
        # Each open session has an access token, a refresh token and perhaps a client secret.
        self._masks = TokenMasks(engine.config.secrets, 4 * MAX_OPEN)
        self._revocations: set[asyncio.Task[None]] = set()
        self._flaws: dict[str, str] = {}

    def conditions(self) -> list[SourceStatus]:
        about = f"{self.host}, with each person's own account"
        return [SourceStatus("mcp", self.name, about, None, self.tenants)]

    @property
    def is_busy(self) -> bool:
        return self.pool.is_busy

    def attach(self) -> None:
        toolbox = self._engine.config.tools
        toolbox.personal[self.name] = self
        toolbox.supply(source(self.name), [self.connect_tool])
        toolbox.report(source(self.name), self.conditions)

    def detach(self) -> None:
        """Withdraw the tools, because the server has left the settings. Running calls go on."""
        self._engine.config.tools.withdraw(source(self.name))
        del self._engine.config.tools.personal[self.name]

    async def run(self) -> None:
        """Wait until cancelled, and then close the sessions."""
        try:
            await asyncio.Event().wait()
        finally:
            await self.pool.close()
            if self._revocations:
                await asyncio.wait(self._revocations, timeout=STOP_SECONDS)
            for task in self._revocations:
                task.cancel()

    def tools_of(self, tx: Tx, person: Person) -> Sequence[Tool]:
        listed = self._lists.load(tx, self._store(person))
        return [self._used_connect_tool, *listed] if listed else [self.connect_tool]

    async def start_sign_in(self, decision: Decision, browser: str) -> SignInStart:
        store = self._store(decision.asker, decision.id)
        if noted := await self._engine.read(lambda tx: store.value(tx, _CHALLENGE, _CHALLENGE)):
            challenge: oauth.Challenge | None = oauth.Challenge.model_validate_json(noted)
        else:
            nobody = self._client.auth(oauth.InMemoryOAuthStore(), "nobody")
            challenge = await find_challenge(self._endpoint(nobody), self._settings.start_timeout)
        try:
            request = await self._auth(store).start_authorization(challenge, session_id=browser)
        except oauth.OAuthError as error:
            raise self._sign_in_failure(error) from None
        return SignInStart(request.url, request.state)

    async def finish_sign_in(self, decision: Decision, browser: str, callback_url: str) -> None:
        store = self._store(decision.asker, decision.id)
        try:
            await self._auth(store).finish_authorization(callback_url, session_id=browser)
        except oauth.OAuthError as error:
            raise self._sign_in_failure(error) from None
        await store.save_note(_CHALLENGE, _CHALLENGE, None)
        # The waiting call meets the same error when it resumes, and reports it.
        with contextlib.suppress(ToolError, SignInRequired):
            await self._fetch_tools(decision.asker)

    def revoke(self, tokens: PersonalSecret, *, tell: bool) -> None:
        task = asyncio.create_task(self._revoke(tokens, tell=tell))
        self._revocations.add(task)
        task.add_done_callback(self._revocations.discard)

    async def _call(
        self, tool: McpTool, arguments: Json, meta: Any, person: Person
    ) -> types.CallToolResult:
        store = self._store(person)

        async def attempt() -> types.CallToolResult:
            async with self._session(store) as client:
                listed = await self._engine.read(partial(self._lists.load, store=store))
                if all(other.spec != tool.spec for other in listed):
                    raise NotRun(
                        "The server has just changed or removed this tool. It did not run."
                    )
                return await client.call_tool(tool.definition.name, arguments, meta=meta)

        try:
            return await attempt()
        except SessionNotFoundError:  # The server dropped an idle session, and ran nothing.
            return await attempt()

    async def _fetch_tools(self, person: Person) -> Sequence[Tool]:
        async with self._session(store := self._store(person)):
            return await self._engine.read(partial(self._lists.load, store=store))

    @contextlib.asynccontextmanager
    async def _session(self, store: PersonalStore) -> AsyncIterator[Client]:
        """Lend the person's open session, with their tool list up to date.

        Raises `SignInRequired` if they have no tokens, or the server no longer takes them.
        """
        if (connected_at := await self._engine.read(store.connected_at)) is None:
            raise SignInRequired(self.name)
        # A new sign-in may be for another account, so it gets a new session.
        key = (store.person.tenant, store.person.id, connected_at)
        async with self.pool.use(key, lambda: self._endpoint(self._auth(store))) as session:
            is_open = False
            try:
                await self._update_list(session, store)
                is_open = True
                yield await session.client()
            except Exception as errors:
                error = root_cause(errors)
                is_lost = isinstance(error, ConnectionClosedError | SessionNotFoundError)
                is_refused = isinstance(error, oauth.OAuthError)
                session.is_broken |= is_lost or is_refused or not is_open
                if isinstance(error, oauth.AuthorizationRequiredError):
                    noted = error.challenge.model_dump_json() if error.challenge else None
                    timeout = self._engine.config.limits.approval_timeout
                    await store.save_note(_CHALLENGE, _CHALLENGE, noted, timeout)
                    raise SignInRequired(self.name) from None
                if is_open and not is_refused:
                    raise
                if isinstance(error, SessionNotFoundError) and session.listed_at:
                    raise error from None
                why = session.endpoint.explain(error).rstrip(".")
                text = f"The MCP server {self.name} is not available: {why}. The call did not run."
                raise NotRun(text, transient=True) from None

    async def _update_list(self, session: PooledSession, store: PersonalStore) -> None:
        client = await session.client()
        async with session.listing:
            if session.listed_at and time.monotonic() - session.listed_at < RELIST_SECONDS:
                return
            async with asyncio.timeout(self._settings.start_timeout):
                entries = await session.lister.entries(client)
            definitions, flaws = await asyncio.to_thread(
                tool_list.parse_all, entries, self._settings.tools, self._engine.config.secrets
            )
            for name in flaws.keys() - self._flaws.keys():
                log.warning("The MCP tool %s__%s is left out: %s", self.name, name, flaws[name])
            self._flaws = flaws
            await self._lists.save(store, definitions)
            session.listed_at = time.monotonic()

    async def _revoke(self, tokens: PersonalSecret, *, tell: bool) -> None:
        channel, _, user = tokens.person_id.partition(":")
        person, is_revoked = Person(channel, user, user, tenant=tokens.tenant), False
        with contextlib.suppress(WrongKey, oauth.OAuthError):
            # The SDK revokes only what it finds in a store, and the database has them no more.
            value, store = (
                self._engine.config.cipher.decrypt(tokens.value),
                oauth.InMemoryOAuthStore(),
            )
            auth = self._client.auth(store, _user_id(person))
            context = oauth.AuthContext(server_url=auth.server_url, user_id=auth.user_id)
            await store.compare_and_set(
                oauth.StoreKey(kind="tokens", context=context), None, value, None
            )
            is_revoked = await auth.delete_tokens()

        def record(work: UnitOfWork) -> None:
            work.audit("connection_revoked", person, service=self.name, confirmed=is_revoked)
            if tell and not is_revoked:
                with work.language_of(private_messages.direct_address(person)):
                    text = tr(
                        "{service} did not confirm that it has revoked my access. I have deleted "
                        "your tokens, and you can also remove Sayso in your account there.",
                        service=self.name,
                    )
                private_messages.send(work, person, text)

        await self._engine.write_with_retry(record)

    def _sign_in_failure(self, error: oauth.OAuthError) -> Refused:
        if error.reason == "access_denied":
            return Conflict(
                Text(
                    "You did not allow access at {service}, so nothing was connected.",
                    service=self.name,
                )
            )
        why = self._engine.config.secrets.mask(describe_error(error)).rstrip(".")
        log.warning("A sign-in to the MCP server %s failed: %s", self.name, why)
        if isinstance(error, oauth.PreRegistrationRequiredError):
            return Conflict(
                Text(
                    "An admin must first register Sayso at {service}. `sayso doctor` says how.",
                    service=self.name,
                )
            )
        return Conflict(Text("The sign-in to {service} failed: {why}.", service=self.name, why=why))

    def _store(self, person: Person, decision_id: str | None = None) -> PersonalStore:
        url = self._client.url
        return PersonalStore(self._engine, self._masks, self.name, url, person, decision_id)

    def _auth(self, store: PersonalStore) -> oauth.UserAuth:
        return self._client.auth(store, _user_id(store.person))


def _user_id(person: Person) -> str:
    return f"{person.tenant}/{person.id}"
