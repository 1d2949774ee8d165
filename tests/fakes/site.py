"""A server on loopback with an API, git repositories, and indexes for pip and npm."""

import asyncio
import gzip
import io
import json
import os
import tarfile
import zipfile
from dataclasses import dataclass

from aiohttp import web

from sayso.adapters.tools.network.certificates import Authority
from tests.support.projects import git

TOKEN = "tok-5be1c07a/93d4+e2f8"
MODULE = "def off(price, percent):\n    return price * (100 - percent) / 100\n"


@dataclass
class Seen:
    method: str
    path: str  # As it was sent, with its query.
    headers: dict  # By their names in lower case.
    body: bytes

    @property
    def token(self):
        return self.headers.get("authorization")


def _wheel():
    info = "percent-1.0.dist-info"
    files = {
        "percent.py": MODULE,
        f"{info}/METADATA": "Metadata-Version: 2.1\nName: percent\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{name},,\n" for name in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def _npm_package():
    files = {
        "package.json": json.dumps({"name": "percent", "version": "1.0.0"}),
        "index.js": "module.exports = 'from npm'",
    }
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w:gz") as archive:
        for name, text in files.items():
            (entry := tarfile.TarInfo(f"package/{name}")).size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return data.getvalue()


class FakeSite:
    """Its repositories are in `git_folder`. A push needs the header `push_token`."""

    def __init__(self, *, secure=False, address="127.0.0.2", git_folder=None):
        self.seen, self.git_folder, self.push_token = [], git_folder, f"Bearer {TOKEN}"
        self.authority, self._address = Authority() if secure else None, address
        self.released = asyncio.Event()  # `…/wait` answers once this is set.

    async def __aenter__(self):
        self._runner = web.ServerRunner(web.Server(self._answer), shutdown_timeout=0.1)
        await self._runner.setup()
        tls = self.authority and self.authority.server_settings(self._address)
        await web.TCPSite(self._runner, self._address, 0, ssl_context=tls).start()
        self.port = self._runner.addresses[0][1]
        self.host = f"{self._address}:{self.port}"
        self.url = f"{'https' if tls else 'http'}://{self.host}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def credential(self, path="/api/", **more):
        return {"url": self.url + path, "value": f"Bearer {TOKEN}"} | more

    def repository(self, name):
        git(self.git_folder, "init", "-q", "--bare", "-b", "main", name)
        return self.git_folder / name

    async def _answer(self, request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        seen = Seen(request.method, request.raw_path, headers, await request.content.read())
        self.seen.append(seen)
        if request.path.startswith("/git/"):
            return await self._git(request, seen)
        if request.path.startswith(("/simple/", "/npm/")):
            return self._packages(request.path)
        return await self._api(request, seen)

    async def _api(self, request, seen):
        token = next((each.token for each in reversed(self.seen) if each.token), "")
        match request.path.rpartition("/")[2]:
            case "echo":  # The last token that it has seen, in a header and in small pieces.
                response = web.StreamResponse(headers={"X-Echo": token})
                await response.prepare(request)
                for character in token + json.dumps(token).replace("/", "\\/"):
                    await response.write(character.encode())
                    await asyncio.sleep(0.001)
                return response
            case "zipped":
                headers = {"Content-Encoding": request.query.get("as", "gzip")}
                return web.Response(body=gzip.compress(f"<{token}>".encode()), headers=headers)
            case "redirect":
                return web.Response(status=302, headers={"Location": request.query["to"]})
            case "large":
                response = web.StreamResponse()
                response.content_length = int(request.query["megabytes"]) * 2**20
                await response.prepare(request)
                for _ in range(response.content_length // 2**18):
                    await response.write(bytes(2**18))
                return response
            case "drop":
                request.transport.abort()
            case "wait":
                await self.released.wait()
            case "missing":
                return web.json_response({"error": "no such ticket"}, status=404)
        return web.Response(text=f"served {len(seen.body)}\n")

    def _packages(self, path):
        if path.endswith(".whl"):
            return web.Response(body=_wheel())
        if path.endswith(".tgz"):
            return web.Response(body=_npm_package())
        if path == "/simple/percent/":
            name = "percent-1.0-py3-none-any.whl"
            return web.Response(text=f'<a href="{name}">{name}</a>', content_type="text/html")
        dist = {"tarball": f"{self.url}/npm/percent/-/percent-1.0.0.tgz"}
        versions = {"1.0.0": {"name": "percent", "version": "1.0.0", "dist": dist}}
        about = {"name": "percent", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
        return web.json_response(about, status=200 if path == "/npm/percent" else 404)

    async def _git(self, request, seen):
        if "git-receive-pack" in seen.path and seen.token != self.push_token:
            return web.Response(status=401, headers={"WWW-Authenticate": "Basic"})
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.git_folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": seen.headers.get("git-protocol", ""),
            "REMOTE_USER": "bot",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": request.path.removeprefix("/git"),
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
        }
        pipe = asyncio.subprocess.PIPE
        backend = await asyncio.create_subprocess_exec(
            "git", "http-backend", env=env, stdin=pipe, stdout=pipe
        )
        head, _, body = (await backend.communicate(seen.body))[0].partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().split("\r\n"))
        return web.Response(
            status=int(headers.pop("Status", "200")[:3]), headers=headers, body=body
        )
