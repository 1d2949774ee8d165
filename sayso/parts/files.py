"""What reads attachments."""

from functools import partial

from sayso.adapters.attachments import Attachments, Transcribe
from sayso.config import Settings
from sayso.config.providers import PROVIDERS
from sayso.runtime.ports.store import Store
from sayso.runtime.ports.unpacker import Unpacker
from sayso.runtime.workspaces import Workspaces


def unpacker(settings: Settings, store: Store, workspaces: Workspaces) -> Unpacker:
    return Attachments(store, workspaces.root, settings.files.max_bytes, _transcriber(settings))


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
