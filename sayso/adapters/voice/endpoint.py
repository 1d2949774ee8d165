"""Transcription by any server that has OpenAI's `/audio/transcriptions`."""

import asyncio

import filetype  # type: ignore[import-untyped]
import openai

from sayso.adapters.documents import Unreadable
from sayso.adapters.http_client import http_client
from sayso.adapters.models.failures import Failure

MODEL = "whisper-1"
ABOUT = "The transcription server"


async def transcribe(
    data: bytes, *, base_url: str, api_key: str, model: str, language: str | None, timeout: float
) -> str:
    # Servers go by the file's name, which a platform may have left out or got wrong.
    file = (f"audio.{filetype.guess_extension(data) or 'ogg'}", data)
    client = openai.AsyncOpenAI(api_key=api_key, base_url=base_url, http_client=http_client(openai))
    try:
        async with client, asyncio.timeout(timeout):
            heard = await client.audio.transcriptions.create(
                file=file, model=model, language=language or openai.omit
            )
    except openai.APIStatusError as error:
        failure = Failure.read(error.status_code, error.body, {})
        raise Unreadable(str(failure.explained(ABOUT, "Check api_key under [voice]."))) from None
    except openai.APIError:
        raise Unreadable(f"{ABOUT} could not be reached. Check base_url under [voice].") from None
    except TimeoutError:
        raise Unreadable(f"{ABOUT} gave no answer in {timeout:g} seconds.") from None
    if not isinstance(text := getattr(heard, "text", None), str):
        raise Unreadable(f"{ABOUT} sent no transcript. Check base_url under [voice].")
    return text
