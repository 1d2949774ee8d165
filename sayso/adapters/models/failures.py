"""Interprets a provider's error: what to tell the person, and whether a retry can help."""

import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz

from sayso.runtime.core.i18n import Text, as_text, sentences, with_full_stop
from sayso.runtime.ports.model import ContextOverflow, KeyRefused, ModelError

_OVERFLOW = (
    r"context[ _](length|size|window|limit)|too many tokens|(prompt|input) is too long"
    r"|input length|input tokens? (count|exceed)|maximum (prompt|model) length|model token limit"
    r"|no user query found"  # Ollama has dropped the user's message to fit its window.
)
_NO_TOOLS = r"not support tools|support tool use|--enable-auto-tool-choice|requires --jinja"
_ADDRESS_ADVICE = "Check the model's base_url and name."
_NUMBER = r"\d+(?:\.\d+)?"
_LONGEST_QUOTE = 1000


@dataclass
class Failure(Exception):
    """An error as the model's server reported it."""

    status: int | None  # None for an error inside a stream that gives no status.
    message: str
    labels: str = ""  # The error's code, and the parameter that it blames.
    wait: float | None = None
    midway: bool = False  # Whether part of the reply had already arrived.

    @classmethod
    def read(
        cls, status: int | None, body: object, headers: Mapping[str, str], *, midway: bool = False
    ) -> "Failure":
        error = body[0] if isinstance(body, list) and body else body  # Gemini sends a list.
        if isinstance(error, dict):
            error = error.get("error") or error
        fields = error if isinstance(error, dict) else {}
        message = str(fields.get("message") or error or "no reason was given")
        if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
            # OpenRouter puts the upstream provider's message here.
            message += f": {metadata['raw']}"
        code = fields.get("code")
        # Inside a stream, OpenRouter and vLLM give the status as the code, DashScope as "<400>".
        if status is None and (
            stated := re.match(r"([45]\d\d) |\S+ <([45]\d\d)>", f"{code} {message}")
        ):
            status = int(stated[1] or stated[2])
        labels = f"{fields.get('param') or ''} {code or ''}"
        return cls(status, message, labels, _retry_delay(headers, fields), midway)

    @property
    def text(self) -> str:
        return f"{self.labels} {self.message}"

    def matches(self, pattern: str) -> bool:
        return re.search(pattern, self.text, re.IGNORECASE) is not None

    @property
    def overflow(self) -> bool:
        # This is OpenAI's message for a request larger than the per-minute token limit.
        if self.status == 429:
            return self.matches("request too large")
        return self.status == 413 or self.matches(_OVERFLOW)

    @property
    def may_be_adaptable(self) -> bool:
        """Whether an adapted request might succeed. llama.cpp gives template errors as 500."""
        return self.status in (400, 422, 500) and not (self.midway or self.overflow)

    def to_model_error(
        self, model: str, key_advice: str, address_advice: str = _ADDRESS_ADVICE
    ) -> ModelError:
        # The provider's message is not shown, because it often quotes part of the key.
        if self.status == 401:
            return KeyRefused(
                Text(
                    "{model} refused the API key (401). {advice}",
                    model=model,
                    advice=as_text(key_advice),
                )
            )
        message = self.message
        # Cut between words, because half of a secret would escape masking.
        if len(message) > _LONGEST_QUOTE:
            message = message[:_LONGEST_QUOTE].rpartition(" ")[0]
        if self.matches("tools with reasoning_effort|/v1/responses") and self.status != 404:
            return ModelError(
                Text(
                    '{model} needs the Responses API. Set api = "responses" in its table. The '
                    "server said: {said}",
                    model=model,
                    said=message,
                )
            )
        if self.matches("anthropic-workspace-id"):
            return ModelError(
                Text(
                    "The key of {model} needs a workspace. Add anthropic-workspace-id to the "
                    "model's headers. The server said: {said}",
                    model=model,
                    said=message,
                )
            )
        if self.matches(_NO_TOOLS):
            return ModelError(
                Text(
                    "{model} cannot call tools. Choose a model that can, switch tool calls on in "
                    "its server, or use an agent without tools. The server said: {said}",
                    model=model,
                    said=message,
                )
            )
        if self.status in (404, 405):
            message = message.rstrip(". ")  # A full stop and advice are added below.
        if self.midway or self.status is None:
            text = Text("{model} failed in mid-reply: {said}", model=model, said=message)
        else:
            text = Text(
                "{model} answered with an error ({status}): {said}",
                model=model,
                status=self.status,
                said=message,
            )
        if self.status in (404, 405):
            return ModelError(sentences(with_full_stop(text), address_advice))
        if self.overflow:
            return ContextOverflow(text)
        return ModelError(text, transient=self._is_transient(), wait=self.wait)

    def _is_transient(self) -> bool:
        # This means no credit is left, but DashScope also uses it for rate limits.
        if self.matches("insufficient_quota"):
            return self.matches("token-limit|allocated quota")
        if self.status is None:
            return not self.matches("data_?inspection_?failed")
        return self.status in (408, 409, 429) or self.status >= 500


def _retry_delay(headers: Mapping[str, str], fields: Mapping[str, object]) -> float | None:
    if re.fullmatch(_NUMBER, milliseconds := headers.get("retry-after-ms", "")):
        return float(milliseconds) / 1000
    if re.fullmatch(_NUMBER, stated := headers.get("retry-after", "")):
        return float(stated)
    if (date := parsedate_tz(stated)) and date[0] < 10_000:
        return max(mktime_tz(date) - time.time(), 0)
    # Gemini puts the delay in the error's details.
    if delay := re.search(rf"retryDelay\W+({_NUMBER})s", str(fields.get("details"))):
        return float(delay[1])
    return None
