"""A `Model` that keeps a llama.cpp server running, and sends it one request at a time."""

import asyncio
import re
import secrets
import tempfile
from asyncio.subprocess import Process
from pathlib import Path

from sayso.adapters import child_process
from sayso.adapters.models.openai.model import OpenAIModel
from sayso.runtime.core.values import Json
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Completion, Listener, ModelError, Request

ENGINE = Path(__file__).with_name("engine.py")
GPU_SETTINGS = ("GGML_", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
LOAD_SECONDS = 300
SILENCE_SECONDS = 600  # On a CPU, a long prompt can take minutes before the first token.


class LocalModel:
    def __init__(
        self, name: str, path: Path, *, context_tokens: int, template: Path | None, parameters: Json
    ) -> None:
        self.name = name
        self.context_tokens = context_tokens
        self._path = path
        self._template = template.read_text(encoding="utf-8") if template else None
        self._parameters = parameters
        self._adaptations = Adaptations()
        self._slot = asyncio.Lock()
        self._key = secrets.token_urlsafe(32)
        self._process: Process | None = None
        self._address = ""
        self._closed = False

    async def start(self) -> Process:
        """Start the server, unless it is running."""
        if self._closed:
            raise ModelError("The embedded model has been shut down.")
        if not self._process or self._process.returncode is not None:
            self._process, ready = await self._launch()
            self._address, self.context_tokens = ready["address"], ready["context_tokens"]
        return self._process

    async def complete(self, request: Request, listener: Listener) -> Completion:
        # Queue here rather than in the server, so that the wait does not count toward the timeout.
        async with self._slot:
            process = await self.start()
            # Use a new client for each request. llama.cpp closes the connection after a stream
            # without announcing it, so an immediate second request on that connection would fail.
            client = self._client()
            try:
                return await client.complete(request, listener)
            except ModelError as error:
                if error.transient and await child_process.ends_within(process, 0.5):
                    text = "The embedded model stopped. It starts again with the next request."
                    raise ModelError(text, transient=True) from error
                raise
            finally:
                await client.close()

    async def serialize(self, request: Request) -> bytes:
        client = self._client()
        try:
            return await client.serialize(request)
        finally:
            await client.close()

    async def close(self) -> None:
        self._closed = True
        await self._stop()
        async with self._slot:  # A request may have been starting a new server meanwhile.
            await self._stop()

    def _client(self) -> OpenAIModel:
        return OpenAIModel(
            self.name,
            base_url=f"{self._address}/v1",
            api_key=self._key,
            context_tokens=self.context_tokens,
            timeout=SILENCE_SECONDS,
            parameters=self._parameters,
            vision=False,
            direct=True,
            adaptations=self._adaptations,
        )

    async def _launch(self) -> tuple[Process, Json]:
        config = {
            "path": str(self._path),
            "template": self._template,
            "context_tokens": self.context_tokens,
            "key": self._key,
        }
        with tempfile.TemporaryFile() as log:
            process = await child_process.start(
                str(ENGINE),
                config=config,
                inherit=GPU_SETTINGS,
                stderr=log.fileno(),
                # Ctrl-C must not reach the server, so that running replies finish.
                start_new_session=True,
            )
            ready = None
            try:
                ready = await asyncio.wait_for(child_process.read_report(process), LOAD_SECONDS)
                if not ready:  # Stopping it at once could cut off the log line with the cause.
                    await child_process.ends_within(process, child_process.GRACE_SECONDS)
            except TimeoutError:
                raise ModelError(f"{self.name} did not load in {LOAD_SECONDS} seconds.") from None
            finally:
                if not ready:
                    await child_process.stop(process)
            if ready:
                return process, ready
            log.seek(0)
            cause = _cause(log.read().decode(errors="replace"), process.returncode)
        raise ModelError(f"The embedded model {self.name} did not start: {cause}")

    async def _stop(self) -> None:
        if self._process:
            await child_process.stop(self._process)


def _cause(log: str, status: int | None) -> str:
    """Find why the server did not start: llama.cpp's first error, or Python's last line."""
    if error := re.search(r"^\S+ E (.+)", log, re.MULTILINE):
        return error[1].strip()
    if status is not None and status < 0:
        return f"it was ended by signal {-status}. It needs enough memory and, on x86, AVX2."
    return log.strip().rpartition("\n")[2] or f"it exited with status {status}."
