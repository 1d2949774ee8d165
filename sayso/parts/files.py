"""The file tools, and what reads attachments."""

from functools import partial

from sayso.adapters.attachments import Attachments, Transcribe
from sayso.adapters.tools import files
from sayso.config import Settings
from sayso.config.providers import PROVIDERS
from sayso.runtime.deps import Workspaces
from sayso.runtime.ports.tool import Tool
from sayso.runtime.ports.unpacker import Unpacker


def tools(settings: Settings) -> list[Tool]:
    limit = settings.files.max_megabytes * 2**20
    changing: list[Tool] = [files.WriteFile(), files.EditFile()]
    return [files.ReadFile(limit), files.ListFiles(), *changing, files.SendFile(limit)]


def unpacker(settings: Settings, workspaces: Workspaces) -> Unpacker:
    limit = settings.files.max_megabytes * 2**20
    return Attachments(workspaces.root, limit, _transcriber(settings))


def _transcriber(settings: Settings) -> Transcribe | None:
    voice = settings.voice
    if voice.remote:
        from sayso.adapters.voice import endpoint

        return partial(
            endpoint.transcribe,
            base_url=voice.base_url or PROVIDERS["openai"].addresses[0],
            api_key=voice.api_key.get_secret_value() if voice.api_key else "none",
            model=voice.model or endpoint.MODEL,
            language=voice.language,
            timeout=voice.timeout,
        )
    if voice.provider == "local":
        from sayso.adapters.voice import local

        return partial(
            local.transcribe,
            model=voice.model or local.MODEL,
            folder=settings.data_dir / "models",
            language=voice.language,
            timeout=voice.timeout,
        )
    return None
