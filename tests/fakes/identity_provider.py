"""An OpenID Connect provider that signs in whoever a test names, and can lie about them."""

import base64
import hashlib
import secrets
import time

from aiohttp import web
from aiohttp.test_utils import TestServer
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet
from yarl import URL

CLIENT, SECRET = "sayso", "client-secret-51d2"


def new_key():
    return ECKey.generate_key("P-256", {"kid": "only"})


class FakeProvider:
    def __init__(self):
        self.published_key = self.signing_key = new_key()
        self.claims = {}  # Of the next ID token. They override the right ones.
        self.userinfo = {}
        self._requests = {}

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/.well-known/openid-configuration", self._describe)
        app.router.add_get("/keys", self._keys)
        app.router.add_get("/authorize", self._authorize)
        app.router.add_post("/token", self._token)
        app.router.add_get("/userinfo", self._userinfo)
        self._server = TestServer(app, host="127.0.0.1")
        await self._server.start_server()
        self.url = f"http://127.0.0.1:{self._server.port}"
        return self

    async def __aexit__(self, *_):
        await self._server.close()

    @property
    def settings(self):
        return {"issuer": self.url, "client_id": CLIENT, "client_secret": SECRET}

    async def _describe(self, _):
        paths = {
            "issuer": "",
            "jwks_uri": "/keys",
            "authorization_endpoint": "/authorize",
            "token_endpoint": "/token",
            "userinfo_endpoint": "/userinfo",
        }
        described = {name: self.url + path for name, path in paths.items()}
        return web.json_response(described | {"id_token_signing_alg_values_supported": ["ES256"]})

    async def _keys(self, _):
        return web.json_response(KeySet([self.published_key]).as_dict(private=False))

    async def _authorize(self, request):
        asked = request.query
        assert (asked["client_id"], asked["code_challenge_method"]) == (CLIENT, "S256")
        self._requests[code := secrets.token_hex()] = asked
        raise web.HTTPSeeOther(URL(asked["redirect_uri"]) % {"code": code, "state": asked["state"]})

    async def _token(self, request):
        form, expected = await request.post(), base64.b64encode(f"{CLIENT}:{SECRET}".encode())
        if request.headers.get("Authorization") != f"Basic {expected.decode()}":
            return web.json_response({"error": "invalid_client"}, status=401)
        asked = self._requests.pop(form["code"], None)
        proof = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
        if not asked or proof.decode().rstrip("=") != asked["code_challenge"]:
            return web.json_response({"error": "invalid_grant"}, status=400)
        now = int(time.time())
        right = {"iss": self.url, "aud": CLIENT, "iat": now, "exp": now + 60}
        claims = right | {"nonce": asked["nonce"]} | self.claims
        token = jwt.encode({"alg": "ES256", "kid": "only"}, claims, self.signing_key)
        return web.json_response({"access_token": "a", "token_type": "Bearer", "id_token": token})

    async def _userinfo(self, _):
        return web.json_response({"sub": self.claims["sub"]} | self.userinfo)
