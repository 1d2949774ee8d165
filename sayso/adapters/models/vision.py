"""Pictures on their way to a model, which may turn out not to see."""

import asyncio
import base64
import logging
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from pathlib import Path

from sayso.adapters.documents import Unreadable, fitted
from sayso.adapters.models.failures import Failure
from sayso.runtime.core.values import File, Message
from sayso.runtime.models.adaptations import DAY, Adaptations
from sayso.runtime.ports.model import Completion, Request

log = logging.getLogger(__name__)

BLIND = "This model does not take pictures."
_SAYS_BLIND = (
    r"not (a )?(multi-?modal|vision|vlm)|support\w* (for )?(image|vision|multi-?modal)"
    r"|image(s|_url| inputs?)\W* (is|are) (not|only) supported|required for image input"
    r"|unknown variant \W?image|content must be a string"
)
_MAX_REMEMBERED = 10_000


def has_pictures(request: Request) -> bool:
    return any(message.images for message in request.messages)


def encoded(message: Message, files: Path) -> Iterator[tuple[str, str]]:
    """The media type and the base64 of each picture that `Sight` has fitted."""
    for picture in message.images:
        data = (files / picture.key).read_bytes()
        kind = "image/png" if data.startswith(b"\x89PNG") else "image/jpeg"
        yield kind, base64.b64encode(data).decode()


class Vision:
    def __init__(self, model: str, vision: bool | None, adaptations: Adaptations) -> None:
        self._model, self._vision, self._adaptations = model, vision, adaptations
        self._refused: set[str] = set()

    async def show(
        self, request: Request, ask: Callable[[Request], Awaitable[Completion]]
    ) -> Completion:
        """Servers word their refusals freely, so the test is whether it passes without pictures."""
        shown = await self.shown(request)
        try:
            return await ask(shown)
        except Failure as failure:
            blind = failure.says(_SAYS_BLIND)
            refusal = failure.status in (400, 415, 422) and not failure.overflow
            if failure.midway or not (
                has_pictures(shown) and (blind or refusal or failure.status == 413)
            ):
                raise
            said = failure.said
        completion = await ask(await self._prepared(request, BLIND if blind else "It was refused."))
        log.warning("%s refused pictures, and answered without them: %s", self._model, said)
        if blind and self._vision is None:
            self._adaptations.put("blind", True, DAY)
        if len(self._refused) > _MAX_REMEMBERED:
            self._refused.clear()
        self._refused.update(p.key for message in request.messages for p in message.images)
        return completion

    async def shown(self, request: Request) -> Request:
        blind = self._vision is False or self._adaptations.get("blind")
        return await self._prepared(request, BLIND if blind else None)

    async def _prepared(self, request: Request, why_not: str | None) -> Request:
        """Each picture is fitted, or gives way to a note."""

        async def fit(picture: File) -> File | str:
            if why_not or picture.key in self._refused:
                return why_not or "It was refused."
            try:
                copy = await fitted(request.files / picture.key)
            except Unreadable as error:
                return str(error)
            except OSError as error:
                return f"{error.strerror}."
            return replace(picture, key=str(copy.relative_to(request.files)))

        messages = list(request.messages)
        for place, message in enumerate(messages):
            if message.images:
                fits = await asyncio.gather(*map(fit, message.images))
                notes = [
                    f"[You cannot see the picture {picture.name}. {why} Tell the person so.]"
                    for picture, why in zip(message.images, fits, strict=True)
                    if isinstance(why, str)
                ]
                images = tuple(one for one in fits if isinstance(one, File))
                content = "\n".join([message.content, *notes])
                messages[place] = replace(message, content=content, images=images)
        return replace(request, messages=messages)
