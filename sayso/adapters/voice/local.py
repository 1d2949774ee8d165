"""Transcription with faster-whisper, in a child process so that the model's memory is freed."""

import io
from pathlib import Path

from sayso.adapters import child_process
from sayso.adapters.child_process import Unreadable

MODEL = "base"
MEGABYTES = 8192  # Enough for the largest Whisper model.


async def transcribe(
    data: bytes, *, model: str, folder: Path, language: str | None, timeout: float
) -> str:
    bounds = child_process.Bounds(timeout, MEGABYTES, at_once=1, inherit=child_process.HUB_SETTINGS)
    more = (model, str(folder), language or "")
    return (await child_process.run("voice.local:run_whisper", data, *more, bounds=bounds)).decode()


def run_whisper(data: bytes, model: str, folder: str, language: str) -> str:
    """Transcribe, in the child process. The first use downloads the model into `folder`."""
    import faster_whisper  # type: ignore[import-untyped]

    sound = faster_whisper.decode_audio(io.BytesIO(data))
    try:
        # Otherwise a local folder named `base` would be loaded as the model.
        if not Path(model).is_absolute():
            model = faster_whisper.download_model(model, cache_dir=folder)
        whisper = faster_whisper.WhisperModel(model, "cpu", compute_type="int8")
    except Exception as error:
        why = str(error).partition("\n")[0]
        raise Unreadable(f"The [voice] model {model} could not be loaded: {why}") from None
    if language and language not in whisper.supported_languages:
        raise Unreadable(f"The [voice] model {model} does not know the language {language}.")
    # Without voice activity detection, Whisper invents words during silence.
    segments, _ = whisper.transcribe(sound, language or None, vad_filter=True)
    return "".join(segment.text for segment in segments)
