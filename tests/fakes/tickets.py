"""A ticket system on the MCP SDK's own server, with a strict OAuth server for several users."""

import asyncio
import base64
import contextlib
import hashlib
import secrets
import socket

import uvicorn
from aiohttp import web
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations
from yarl import URL

from tests.support.api import eventually


class Tickets:
    def __init__(self, issuer_host="127.0.0.1"):
        self._issuer_host = issuer_host
        self.created = []  # The user and the title of each ticket.
        self.access, self.refresh = {}, {}  # The user of each live token.
        self.issued = []  # Every token, live or not.
        self.refreshes = self.reused_refresh_tokens = 0
        self.registers, self.revokes = True, True
        self.clients = {}  # Each client's redirect addresses.
        self._codes, self._scopes = {}, {}  # Each user's scopes are those of their last sign-in.

    async def __aenter__(self):
        self._stack = contextlib.AsyncExitStack()
        await self._start_oauth()
        await self._start_mcp()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @property
    def settings(self):
        return {"url": self.url, "personal": True, "trust_hints": True}

    def revoke_all(self):
        self.access.clear()
        self.refresh.clear()

    async def verify_token(self, token):
        if user := self.access.get(token):
            return AccessToken(
                token=token,
                client_id=user,
                subject=user,
                scopes=self._scopes[user],
                resource=self.url,
            )
        return None

    async def _start_mcp(self):
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        auth = AuthSettings(
            issuer_url=self.issuer,
            resource_server_url=self.url,
            required_scopes=["tickets"],
            validate_token_resource=True,
        )
        self.required_scopes = auth.required_scopes
        self.sdk = sdk = MCPServer("tickets", token_verifier=self, auth=auth, log_level="ERROR")

        @sdk.tool(annotations=ToolAnnotations(read_only_hint=True))
        async def whoami() -> str:
            token = get_access_token()
            return f"{token.subject}, with the token {token.token}"

        @sdk.tool()
        async def create(title: str) -> str:
            self.created.append((get_access_token().subject, title))
            return f"Created {title}."

        config = uvicorn.Config(
            sdk.streamable_http_app(), log_config=None, ws="none", timeout_graceful_shutdown=0.1
        )
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([listener]))

        async def stop():
            server.should_exit = True
            await serving

        self.stop_mcp = stop
        self._stack.push_async_callback(stop)
        await eventually(lambda: server.started)

    async def _start_oauth(self):
        app = web.Application()
        app.router.add_get("/.well-known/oauth-authorization-server", self._metadata)
        app.router.add_post("/register", self._register)
        app.router.add_get("/authorize", self._login_page)
        app.router.add_post("/authorize", self._authorize)
        app.router.add_post("/token", self._token)
        app.router.add_post("/revoke", self._revoke)
        await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
        self._stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.issuer = f"http://{self._issuer_host}:{runner.addresses[0][1]}"

    async def _metadata(self, http):
        paths = {"authorization": "authorize", "token": "token", "revocation": "revoke"}
        paths |= {"registration": "register"} if self.registers else {}
        endpoints = {f"{name}_endpoint": f"{self.issuer}/{path}" for name, path in paths.items()}
        methods = {"code_challenge_methods_supported": ["S256"]}
        return web.json_response({"issuer": self.issuer} | endpoints | methods)

    async def _register(self, http):
        client = await http.json() | {"client_id": secrets.token_hex(4)}
        self.clients[client["client_id"]] = client["redirect_uris"]
        return web.json_response(client, status=201)

    async def _login_page(self, http):
        form = '<form method="post"><input name="user"><button>Allow</button></form>'
        return web.Response(text=form, content_type="text/html")

    async def _authorize(self, http):
        asked, user = http.query, (await http.post())["user"]
        assert asked["redirect_uri"] in self.clients[asked["client_id"]]
        self._scopes[user] = asked["scope"].split()
        self._codes[code := secrets.token_hex(8)] = user, asked["code_challenge"]
        answer = {"code": code} if user else {"error": "access_denied"}
        raise web.HTTPFound(URL(asked["redirect_uri"]).with_query(state=asked["state"], **answer))

    async def _token(self, http):
        form = await http.post()
        if form["grant_type"] == "refresh_token":  # Each refresh token works once.
            user = self.refresh.pop(form["refresh_token"], None)
            self.refreshes += bool(user)
            self.reused_refresh_tokens += not user
        else:
            user, challenge = self._codes.pop(form["code"], (None, None))
            proof = hashlib.sha256(form["code_verifier"].encode()).digest()
            user = base64.urlsafe_b64encode(proof).decode().rstrip("=") == challenge and user
        if not user or form["resource"] != self.url:
            return web.json_response({"error": "invalid_grant"}, status=400)
        access, refresh = secrets.token_hex(12), secrets.token_hex(12)
        self.access[access] = self.refresh[refresh] = user
        self.issued += [access, refresh]
        issued = {"access_token": access, "refresh_token": refresh}
        return web.json_response(issued | {"token_type": "Bearer", "expires_in": 3600})

    async def _revoke(self, http):
        if not self.revokes:
            raise web.HTTPBadRequest
        token = (await http.post())["token"]
        self.access.pop(token, None)
        self.refresh.pop(token, None)
        return web.Response()
