"""Transcription by faster-whisper, in a process that holds the model only while it works."""

import io
from pathlib import Path

from sayso.adapters import child_process
from sayso.adapters.child_process import Unreadable

MODEL = "base"
MEGABYTES = 8192  # Enough for the largest Whisper.


async def transcribe(
    data: bytes, *, model: str, folder: Path, language: str | None, timeout: float
) -> str:
    bounds = child_process.Bounds(timeout, MEGABYTES, at_once=1, inherit=child_process.HUB_SETTINGS)
    more = (model, str(folder), language or "")
    return (await child_process.run("voice.local:listen", data, *more, bounds=bounds)).decode()


def listen(data: bytes, model: str, folder: str, language: str) -> str:
    """In the child. The first use downloads the model into `folder`."""
    import faster_whisper  # type: ignore[import-untyped]

    sound = faster_whisper.decode_audio(io.BytesIO(data))
    try:
        if not Path(model).is_absolute():  # Or any folder called `base` would pass for the model.
            model = faster_whisper.download_model(model, cache_dir=folder)
        whisper = faster_whisper.WhisperModel(model, "cpu", compute_type="int8")
    except Exception as error:
        why = str(error).partition("\n")[0]
        raise Unreadable(f"The [voice] model {model} could not be loaded: {why}") from None
    if language and language not in whisper.supported_languages:
        raise Unreadable(f"The [voice] model {model} does not know the language {language}.")
    # Without the filter, Whisper hears words in silence.
    segments, _ = whisper.transcribe(sound, language or None, vad_filter=True)
    return "".join(segment.text for segment in segments)
