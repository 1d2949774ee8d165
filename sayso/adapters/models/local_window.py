"""Asks a self-hosted server which context window it really uses for a model.

This matters most for Ollama, which drops whatever does not fit without reporting an error.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp

TIMEOUT_SECONDS = 3
OLLAMA_DEFAULT = 4096


class Unreachable(Exception):
    """The server is down, or still starting."""


@dataclass(frozen=True, slots=True)
class ServedWindow:
    server: str
    # None if the model is not loaded, or this server version does not report it.
    tokens: int | None


async def fetch_window(
    base_url: str, model: str, headers: Mapping[str, str], *, load_seconds: float
) -> ServedWindow | None:
    """Return the server's kind and window, or None if it is of no known kind or too slow.

    If `load_seconds` is not zero, Ollama is first given that long to load the model.
    """
    root = base_url.removesuffix("/v1")
    timeout = aiohttp.ClientTimeout(TIMEOUT_SECONDS)
    try:
        async with aiohttp.ClientSession(headers=headers, timeout=timeout, trust_env=True) as http:
            return (
                await _ollama(http, root, model, load_seconds)
                or await _llama_cpp(http, root, model)
                or await _lm_studio(http, root, model)
                or await _vllm(http, root, model)
            )
    except TimeoutError:
        return None
    except (aiohttp.ClientError, ValueError) as error:
        raise Unreachable from error


async def _ollama(
    http: aiohttp.ClientSession, root: str, model: str, load_seconds: float
) -> ServedWindow | None:
    async def loaded() -> list[dict[str, Any]] | None:
        if "models" not in (reply := await _get(http, f"{root}/api/ps")):
            return None
        names = (model.lower(), f"{model.lower()}:latest")
        rows = _rows(reply["models"])
        return [row for row in rows if str(row.get("name") or row.get("model")).lower() in names]

    if (rows := await loaded()) is None:
        return None
    if not rows and load_seconds:  # A request without a prompt only loads the model.
        body, timeout = {"model": model, "stream": False}, aiohttp.ClientTimeout(load_seconds)
        url = f"{root}/api/generate"
        async with http.post(url, json=body, timeout=timeout, allow_redirects=False) as response:
            await response.read()
        rows = await loaded()
    return ServedWindow("Ollama", _tokens(rows[0].get("context_length")) if rows else None)


async def _llama_cpp(http: aiohttp.ClientSession, root: str, model: str) -> ServedWindow | None:
    # The parameters are for a server that routes among several models.
    props = await _get(http, f"{root}/props", model=model, autoload="false")
    if not isinstance(settings := props.get("default_generation_settings"), dict):
        return None
    return ServedWindow("llama.cpp", _tokens(settings.get("n_ctx")))


async def _lm_studio(http: aiohttp.ClientSession, root: str, model: str) -> ServedWindow | None:
    for row in _rows((await _get(http, f"{root}/api/v0/models")).get("data")):
        if row.get("id") == model and "state" in row:
            return ServedWindow("LM Studio", _tokens(row.get("loaded_context_length")))
    return None


async def _vllm(http: aiohttp.ClientSession, root: str, model: str) -> ServedWindow | None:
    for row in _rows((await _get(http, f"{root}/v1/models")).get("data")):
        if row.get("id") == model and "max_model_len" in row:
            return ServedWindow("vLLM", _tokens(row["max_model_len"]))
    return None


async def _get(http: aiohttp.ClientSession, url: str, **query: str) -> dict[str, Any]:
    """Return the JSON object at this URL, or an empty one if the server has none there."""
    async with http.get(url, params=query, allow_redirects=False) as response:
        if response.status in (502, 503, 504):  # The server is still starting.
            raise Unreachable
        if response.status != 200 or response.content_type == "text/event-stream":
            return {}
        try:
            reply = await response.json(content_type=None)
        except ValueError:
            return {}
    return reply if isinstance(reply, dict) else {}


def _rows(value: object) -> list[dict[str, Any]]:
    return [row for row in value if isinstance(row, dict)] if isinstance(value, list) else []


def _tokens(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
