"""Starts a temporary gateway that shares nothing with the user's own gateway but its models."""

import contextlib
import os
import secrets
import tempfile
import tomllib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2

import sayso
from bench.tasks.approver import Json
from sayso.config import loader
from sayso.config.fields import normalize_key

# A model on a CPU would need minutes to read a result of the default length.
MAX_RESULT_CHARACTERS = 2000


@dataclass(frozen=True)
class Gateway:
    http: httpx2.AsyncClient
    folder: Path

    def real_folder(self, kind: str) -> Path:
        """The folder of the workspace that all tasks of this kind use, one after another."""
        return self.folder / kind

    async def call(self, method: str, path: str, body: Json | None = None) -> Any:
        response = await self.http.request(method, path, json=body)
        if response.is_error:
            raise RuntimeError(f"{method} {path} gave {response.status_code}: {response.text}")
        return response.json()["data"]


def read_models(file: Path) -> Json:
    """Return a settings file's model tables, and load the `.env` file that they may refer to."""
    try:
        tables = tomllib.loads(loader.read(file))
    except tomllib.TOMLDecodeError as error:
        raise sayso.SettingsError(f"{file}: not valid TOML: {error}.") from None
    for name, value in loader.variables_for(file.parent).items():
        if not name.lower().endswith("_proxy"):  # Sayso takes no proxy from a `.env` file.
            os.environ[name] = value
    return next((table for key, table in tables.items() if normalize_key(key) == "models"), {})


def settings(models: Json, folder: Path, token: str) -> Json:
    """Build the gateway's settings. A key that is None is not taken from the environment."""
    return {
        "models": models,
        "data_dir": str(folder / "data"),
        "database_url": None,
        "redis_url": None,
        "telemetry": {"traces_url": None},
        "server": {
            "host": "127.0.0.1",
            "port": 0,
            "public_url": None,
            "admin_token": token,
            "drain": "1s",
        },
        "shell": {"sandbox": "required"},
        "web": {"search": "off"},
        "guard": [{"tool": "web_fetch", "action": "ask"}],
        "limits": {"max_result_characters": MAX_RESULT_CHARACTERS},
        "workspaces": {
            mode: {"path": str(folder / mode), "mode": mode} for mode in ("shared", "copy")
        },
    }


@contextlib.asynccontextmanager
async def start(models: Json, rounds: int) -> AsyncIterator[Gateway]:
    token = secrets.token_urlsafe()
    with tempfile.TemporaryDirectory(prefix="sayso-tasks-") as name:
        folder = Path(name)
        for mode in ("shared", "copy"):
            (folder / mode).mkdir()
        async with (
            sayso.start(settings(models, folder, token), http=True) as running,
            httpx2.AsyncClient(
                base_url=str(running.url),
                headers={"Authorization": f"Bearer {token}"},
                timeout=None,
                trust_env=False,
            ) as http,
        ):
            gateway = Gateway(http, folder)
            await gateway.call("PUT", "/api/v1/agents/1", {"maxIterations": rounds})
            yield gateway
