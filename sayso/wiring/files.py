"""What reads attachments."""

from functools import partial

from sayso.adapters.attachments import Attachments, Transcribe
from sayso.config import Settings, endpoints
from sayso.config.providers import PROVIDERS
from sayso.runtime.core.workspaces import Workspaces
from sayso.runtime.ports.services import Unpacker
from sayso.runtime.ports.store import Store


def unpacker(settings: Settings, store: Store, workspaces: Workspaces) -> Unpacker:
    return Attachments(store, workspaces.root, settings.files.max_bytes, _transcriber(settings))


def _transcriber(settings: Settings) -> Transcribe | None:
    voice = settings.voice
    if voice.remote:
        from sayso.adapters.voice import endpoint

        place = endpoints.endpoint(voice.base_url or PROVIDERS["openai"].addresses[0])
        api_key = voice.api_key.get_secret_value() if voice.api_key else "none"
        return partial(
            endpoint.transcribe,
            base_url=place.url,
            query=dict(place.query),
            api_key=api_key,
            headers=place.key_headers(api_key),
            model=voice.model or (endpoint.OPENAI_MODEL if place.at_openai else endpoint.MODEL),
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
