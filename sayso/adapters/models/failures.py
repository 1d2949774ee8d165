"""What a provider's error means: for the person who asked, and for the next try."""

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
    r"|no user query found"  # Ollama has cut the question off to fit its window.
)
_NO_TOOLS = r"not support tools|support tool use|--enable-auto-tool-choice|requires --jinja"
_ADDRESS_ADVICE = "Check the model's base_url and name."
_NUMBER = r"\d+(?:\.\d+)?"
_LONGEST_QUOTE = 1000


@dataclass
class Failure(Exception):
    """An error as the server stated it."""

    status: int | None  # None for one inside a stream that names no status.
    said: str
    labels: str = ""  # Its code, and the parameter that it blames.
    wait: float | None = None
    midway: bool = False  # Part of the reply has been heard.

    @classmethod
    def read(
        cls, status: int | None, body: object, headers: Mapping[str, str], *, midway: bool = False
    ) -> "Failure":
        error = body[0] if isinstance(body, list) and body else body  # Gemini sends a list.
        if isinstance(error, dict):
            error = error.get("error") or error
        fields = error if isinstance(error, dict) else {}
        said = str(fields.get("message") or error or "no reason was given")
        if isinstance(more := fields.get("metadata"), dict) and more.get("raw"):
            said += f": {more['raw']}"  # OpenRouter keeps the real provider's words here.
        code = fields.get("code")
        # Inside a stream, OpenRouter and vLLM give the status as the code, DashScope as "<400>".
        if status is None and (
            stated := re.match(r"([45]\d\d) |\S+ <([45]\d\d)>", f"{code} {said}")
        ):
            status = int(stated[1] or stated[2])
        labels = f"{fields.get('param') or ''} {code or ''}"
        return cls(status, said, labels, _stated_wait(headers, fields), midway)

    @property
    def text(self) -> str:
        return f"{self.labels} {self.said}"

    def says(self, pattern: str) -> bool:
        return re.search(pattern, self.text, re.IGNORECASE) is not None

    @property
    def overflow(self) -> bool:
        if self.status == 429:  # OpenAI's words for more than a whole minute's allowance.
            return self.says("request too large")
        return self.status == 413 or self.says(_OVERFLOW)

    @property
    def about_wording(self) -> bool:
        """Put differently, the request might pass. llama.cpp gives a template's refusal as 500."""
        return self.status in (400, 422, 500) and not (self.midway or self.overflow)

    def explained(
        self, model: str, key_advice: str, address_advice: str = _ADDRESS_ADVICE
    ) -> ModelError:
        if self.status == 401:  # The provider's own words tend to quote part of the key.
            return KeyRefused(
                Text(
                    "{model} refused the API key (401). {advice}",
                    model=model,
                    advice=as_text(key_advice),
                )
            )
        said = self.said
        if len(said) > _LONGEST_QUOTE:  # Cut between words, or half a secret would escape masking.
            said = said[:_LONGEST_QUOTE].rpartition(" ")[0]
        if self.says("tools with reasoning_effort|/v1/responses") and self.status != 404:
            return ModelError(
                Text(
                    '{model} needs the Responses API. Set api = "responses" in its table. The '
                    "server said: {said}",
                    model=model,
                    said=said,
                )
            )
        if self.says("anthropic-workspace-id"):
            return ModelError(
                Text(
                    "The key of {model} needs a workspace. Add anthropic-workspace-id to the "
                    "model's headers. The server said: {said}",
                    model=model,
                    said=said,
                )
            )
        if self.says(_NO_TOOLS):
            return ModelError(
                Text(
                    "{model} cannot call tools. Choose a model that can, switch tool calls on in "
                    "its server, or use an agent without tools. The server said: {said}",
                    model=model,
                    said=said,
                )
            )
        if self.status in (404, 405):
            said = said.rstrip(". ")  # Advice follows, after a full stop of ours.
        if self.midway or self.status is None:
            text = Text("{model} failed in mid-reply: {said}", model=model, said=said)
        else:
            text = Text(
                "{model} answered with an error ({status}): {said}",
                model=model,
                status=self.status,
                said=said,
            )
        if self.status in (404, 405):
            return ModelError(sentences(with_full_stop(text), address_advice))
        if self.overflow:
            return ContextOverflow(text)
        return ModelError(text, transient=self._may_pass(), wait=self.wait)

    def _may_pass(self) -> bool:
        if self.says("insufficient_quota"):  # An empty account, but at DashScope a rate limit too.
            return self.says("token-limit|allocated quota")
        if self.status is None:
            return not self.says("data_?inspection_?failed")
        return self.status in (408, 409, 429) or self.status >= 500


def _stated_wait(headers: Mapping[str, str], fields: Mapping[str, object]) -> float | None:
    if re.fullmatch(_NUMBER, milliseconds := headers.get("retry-after-ms", "")):
        return float(milliseconds) / 1000
    if re.fullmatch(_NUMBER, stated := headers.get("retry-after", "")):
        return float(stated)
    if (date := parsedate_tz(stated)) and date[0] < 10_000:
        return max(mktime_tz(date) - time.time(), 0)
    if delay := re.search(rf"retryDelay\W+({_NUMBER})s", str(fields.get("details"))):  # Gemini.
        return float(delay[1])
    return None
