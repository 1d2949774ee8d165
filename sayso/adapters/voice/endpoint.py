"""Transcription by any server that has OpenAI's `/audio/transcriptions`."""

import asyncio

import filetype  # type: ignore[import-untyped]
import openai

from sayso.adapters.documents import Unreadable
from sayso.adapters.http_client import http_client
from sayso.adapters.models.failures import Failure

OPENAI_MODEL = "gpt-transcribe"
MODEL = "whisper-1"  # The model name that most other servers accept.
ABOUT = "The transcription server"


async def transcribe(
    data: bytes,
    *,
    base_url: str,
    api_key: str,
    query: dict[str, str],
    headers: dict[str, str],
    model: str,
    language: str | None,
    timeout: float,
) -> str:
    # Servers detect the format from the file name, which a platform may have omitted or got wrong.
    file = (f"audio.{filetype.guess_extension(data) or 'ogg'}", data)
    client = openai.AsyncOpenAI(
        api_key=api_key,
        base_url=base_url,
        default_query=query,
        default_headers=headers,
        http_client=http_client(openai),
    )
    # This model takes `languages` instead of `language`.
    takes_list = model.startswith(OPENAI_MODEL)
    try:
        async with client, asyncio.timeout(timeout):
            transcription = await client.audio.transcriptions.create(
                file=file,
                model=model,
                language=language if language and not takes_list else openai.omit,
                languages=[language] if language and takes_list else openai.omit,
            )
    except openai.APIStatusError as error:
        failure = Failure.read(error.status_code, error.body, {})
        advice = "Check api_key under [voice].", "Check base_url and model under [voice]."
        raise Unreadable(str(failure.to_model_error(ABOUT, *advice))) from None
    except openai.APIError:
        raise Unreadable(f"{ABOUT} could not be reached. Check base_url under [voice].") from None
    except TimeoutError:
        raise Unreadable(f"{ABOUT} gave no answer in {timeout:g} seconds.") from None
    if not isinstance(text := getattr(transcription, "text", None), str):
        raise Unreadable(f"{ABOUT} sent no transcript. Check base_url under [voice].")
    return text
