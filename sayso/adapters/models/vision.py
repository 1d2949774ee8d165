"""Prepares the pictures in a request, and falls back to text if the model cannot take them."""

import asyncio
import base64
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path

from sayso.adapters.documents import Unreadable, fit_picture
from sayso.adapters.models.failures import Failure
from sayso.runtime.core.values import File, Message
from sayso.runtime.models.adaptations import DAY, Adaptations
from sayso.runtime.ports.model import Completion, Request

log = logging.getLogger(__name__)

NO_VISION = "This model does not take pictures."
_NO_VISION_ERROR = (
    r"not (a )?(multi-?modal|vision|vlm)|support\w* (for )?(image|vision|multi-?modal)"
    r"|image(s|_url| inputs?)\W* (is|are) (not|only) supported|required for image input"
    r"|unknown variant \W?image|content must be a string"
)
_MAX_REMEMBERED = 10_000


def has_pictures(request: Request) -> bool:
    return any(message.images for message in request.messages)


def encode_pictures(message: Message, files: Path) -> Iterator[tuple[str, str]]:
    """Yield the media type and base64 data of each picture, after `Vision` has prepared it."""
    for picture in message.images:
        data = (files / picture.key).read_bytes()
        kind = "image/png" if data.startswith(b"\x89PNG") else "image/jpeg"
        yield kind, base64.b64encode(data).decode()


class Vision:
    """Tracks whether one model takes pictures, and which pictures it has refused."""

    def __init__(self, model: str, vision: bool | None, adaptations: Adaptations) -> None:
        self._model, self._vision, self._adaptations = model, vision, adaptations
        self._refused: set[str] = set()

    async def ask_with_pictures(
        self, request: Request, ask: Callable[[Request], Awaitable[Completion]]
    ) -> Completion:
        """Send a request, and send it again without its pictures if the server refuses it.

        Servers word this error in many ways, so the test is whether the second request succeeds.
        """
        shown = await self.prepare(request)
        try:
            return await ask(shown)
        except Failure as failure:
            no_vision = failure.matches(_NO_VISION_ERROR)
            refusal = failure.status in (400, 415, 422) and not failure.overflow
            if failure.midway or not (
                has_pictures(shown) and (no_vision or refusal or failure.status == 413)
            ):
                raise
            reason = failure.message
        completion = await ask(
            await self._replace_pictures(request, NO_VISION if no_vision else "It was refused.")
        )
        log.warning("%s refused pictures, and answered without them: %s", self._model, reason)
        if no_vision and self._vision is None:
            self._adaptations.put("blind", True, DAY)
        if len(self._refused) > _MAX_REMEMBERED:
            self._refused.clear()
        self._refused.update(p.key for message in request.messages for p in message.images)
        return completion

    async def prepare(self, request: Request) -> Request:
        no_vision = self._vision is False or self._adaptations.get("blind")
        return await self._replace_pictures(request, NO_VISION if no_vision else None)

    async def _replace_pictures(self, request: Request, why_not: str | None) -> Request:
        """Replace each picture with a copy that providers accept, or with an explanatory note."""

        async def fit(picture: File) -> File | str:
            if why_not or picture.key in self._refused:
                return why_not or "It was refused."
            try:
                copy = await fit_picture(request.files / picture.key)
            except Unreadable as error:
                return str(error)
            except OSError as error:
                return f"{error.strerror}."
            return replace(picture, key=str(copy.relative_to(request.files)))

        messages = list(request.messages)
        for position, message in enumerate(messages):
            if message.images:
                results = await asyncio.gather(*map(fit, message.images))
                notes = [
                    f"[You cannot see the picture {picture.name}. {why} Tell the person so.]"
                    for picture, why in zip(message.images, results, strict=True)
                    if isinstance(why, str)
                ]
                images = tuple(result for result in results if isinstance(result, File))
                content = "\n".join([message.content, *notes])
                messages[position] = replace(message, content=content, images=images)
        return replace(request, messages=messages)
