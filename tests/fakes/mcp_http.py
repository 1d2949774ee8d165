"""The fake MCP server over streamable HTTP, with sessions and a strict OAuth server."""

import asyncio
import base64
import hashlib
import json
import secrets

from aiohttp import web
from yarl import URL

from tests.fakes.mcp import Desk


class FakeMcp:
    def __init__(self):
        self._news = asyncio.Queue()
        self.desk = Desk(self._news.put_nowait)
        self.sessions = set()
        self.headers = []  # Of each call.
        self.tokens = None  # A set: only these bearer tokens are let in.
        self.down = False
        self.documents = {}  # Clients' metadata documents by address. With any, none may register.
        self.refresh_token, self.refreshes = None, 0

    async def __aenter__(self):
        app = web.Application()
        app.router.add_route("*", "/mcp", self._mcp)
        app.router.add_get("/resource", self._resource)
        app.router.add_get("/.well-known/oauth-authorization-server", self._metadata)
        app.router.add_post("/register", self._register)
        app.router.add_get("/authorize", self._authorize)
        app.router.add_post("/token", self._token)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.origin = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self.url = f"{self.origin}/mcp"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    async def _mcp(self, http):
        if self.down:
            raise web.HTTPBadGateway
        token = http.headers.get("Authorization", "").removeprefix("Bearer ")
        if self.tokens is not None and token not in self.tokens:
            challenge = f'Bearer resource_metadata="{self.origin}/resource", scope="desk"'
            raise web.HTTPUnauthorized(headers={"WWW-Authenticate": challenge})
        request = await http.json() if http.method == "POST" else {}
        session = http.headers.get("Mcp-Session-Id")
        if request.get("method") == "initialize":
            self.sessions.add(session := secrets.token_hex(8))
        if session not in self.sessions:
            raise web.HTTPNotFound if session else web.HTTPBadRequest
        if http.method == "DELETE":
            self.sessions.remove(session)
            return web.Response()
        if http.method == "GET":
            stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await stream.prepare(http)
            while True:
                await stream.write(f"data: {json.dumps(await self._news.get())}\n\n".encode())
        if (answer := self.desk.answer(request)) is None:
            return web.Response(status=202)
        if request["method"] == "tools/call":
            self.headers.append(http.headers)
            if request["params"]["name"].startswith("crash"):
                http.transport.abort()
        return web.json_response(answer, headers={"Mcp-Session-Id": session})

    async def _resource(self, http):
        return web.json_response({"resource": self.url, "authorization_servers": [self.origin]})

    async def _metadata(self, http):
        paths = {"authorization": "authorize", "token": "token", "registration": "register"}
        endpoints = {f"{name}_endpoint": f"{self.origin}/{path}" for name, path in paths.items()}
        methods = {"code_challenge_methods_supported": ["S256"]}
        if self.documents:
            del endpoints["registration_endpoint"]
            methods["client_id_metadata_document_supported"] = True
            methods["authorization_response_iss_parameter_supported"] = True
        return web.json_response({"issuer": self.origin} | endpoints | methods)

    async def _register(self, http):
        self._client = await http.json() | {"client_id": "client-1"}
        return web.json_response(self._client, status=201)

    async def _authorize(self, http):
        asked = self._asked = http.query
        client = self.documents[asked["client_id"]] if self.documents else self._client
        assert asked["redirect_uri"] in client["redirect_uris"] and "desk" in asked["scope"]
        answer = {"code": "c", "state": asked["state"], "iss": self.origin}
        raise web.HTTPFound(URL(asked["redirect_uri"]).with_query(answer))

    async def _token(self, http):
        form = await http.post()
        if form["grant_type"] == "refresh_token":
            valid = form["refresh_token"] == self.refresh_token
            self.refreshes += valid
        else:
            proof = base64.urlsafe_b64encode(
                hashlib.sha256(form["code_verifier"].encode()).digest()
            )
            valid = proof.decode().rstrip("=") == self._asked["code_challenge"]
        if not valid or form["resource"] != self.url:
            return web.json_response({"error": "invalid_grant"}, status=400)
        access, self.refresh_token = secrets.token_hex(12), secrets.token_hex(12)
        self.tokens = {access}
        issued = {"access_token": access, "refresh_token": self.refresh_token}
        return web.json_response(issued | {"token_type": "Bearer", "expires_in": 3600})
