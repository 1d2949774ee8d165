"""Embedders turn text into vectors, with fastembed or through an OpenAI-compatible endpoint."""

import asyncio
import os
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol

from sayso.adapters.http_client import http_client


class EmbeddingFailed(Exception):
    """The message explains the failure to a person."""


class Embedder(Protocol):
    name: str  # Vectors are comparable only if they were made under the same name.

    @property
    def delay(self) -> str | None:
        """The reason why the embedder is not ready yet, or None if it is ready."""

    async def embed(self, texts: Sequence[str], *, query: bool) -> Sequence[Any]:
        """Return one vector for each text. Raises `EmbeddingFailed`."""

    async def close(self) -> None: ...


class RemoteEmbedder:
    """Calls the `/embeddings` route of an OpenAI-compatible server."""

    delay = None

    def __init__(self, model: str, base_url: str, api_key: str) -> None:
        import openai

        self.name, self._model = f"{model} at {base_url.rstrip('/')}", model
        self._client = openai.AsyncOpenAI(
            api_key=api_key,
            base_url=base_url,
            max_retries=0,
            timeout=120,
            http_client=http_client(openai),
        )

    async def embed(self, texts: Sequence[str], *, query: bool) -> Sequence[Any]:
        import openai

        body = {"model": self._model, "input": list(texts), "encoding_format": "float"}
        try:
            answer: Any = await self._client.post("/embeddings", body=body, cast_to=object)
            rows = sorted(answer["data"], key=lambda row: row.get("index", 0))
            return [row["embedding"] for row in rows]
        except openai.APIStatusError as error:
            message = error.body.get("message") if isinstance(error.body, dict) else error.body
            raise EmbeddingFailed(f"The endpoint answered {error.status_code}: {message}") from None
        except openai.APIError:
            raise EmbeddingFailed("The endpoint cannot be reached.") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise EmbeddingFailed("The endpoint's answer holds no embeddings.") from None

    async def close(self) -> None:
        await self._client.close()


class LocalEmbedder:
    """Runs a fastembed model in this process. The model is loaded on first use."""

    def __init__(self, model: str, cache: Path, files: Path | None) -> None:
        self.name, self._cache, self._files = model, cache, files
        self._model: Future[Any] | None = None

    @property
    def delay(self) -> str | None:
        if self._model is None or self._model.done():
            return None
        return (
            f"The model {self.name} is still being {'' if self._files else 'downloaded or '}loaded."
        )

    async def embed(self, texts: Sequence[str], *, query: bool) -> Sequence[Any]:
        if self._model is None or (self._model.done() and self._model.exception()):
            self._model = Future()
            # Once running, the future cannot be cancelled by a caller that stops waiting.
            self._model.set_running_or_notify_cancel()
            # The thread is a daemon, so that a download cannot delay shutdown.
            threading.Thread(target=self._load, args=(self._model,), daemon=True).start()
        try:
            model = await asyncio.wrap_future(self._model)
            return await asyncio.to_thread(
                list, (model.query_embed if query else model.embed)(texts)
            )
        except Exception as error:  # fastembed and ONNX raise many different exception types.
            raise EmbeddingFailed(f"fastembed failed: {error}") from None

    async def close(self) -> None:
        self._model = None

    def _load(self, result: Future[Any]) -> None:
        try:
            from fastembed import TextEmbedding

            threads = max(1, (os.cpu_count() or 1) // 2)  # Leave half of the CPUs for the chats.
            files = self._files and str(self._files)
            result.set_result(
                TextEmbedding(self.name, str(self._cache), threads, specific_model_path=files)
            )
        except Exception as error:
            fix = "Without a way to download it, set [knowledge.embeddings] path or base_url."
            result.set_exception(error if self._files else OSError(f"{str(error)[:200]} {fix}"))
