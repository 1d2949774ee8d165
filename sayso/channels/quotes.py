"""How the platforms' readers put what a message shows into words for the model."""

from collections.abc import Iterable, Sequence

from sayso.channels.port import Quote
from sayso.runtime.core.values import Json

PREVIEW = "Link preview"


def forwarded_from(author: str | None) -> str:
    return f"Forwarded from {author}" if author else "Forwarded"


def lines(*parts: str | None) -> str:
    return "\n".join(filter(None, parts))


def linked(label: str | None, url: str | None) -> str:
    """A link's words with its address, which a person sees by pointing at it."""
    return f"{label} ({url})" if label and url and label != url else label or url or ""


def tagged(kind: str, *details: str | None) -> str:
    """Something that is not running text, as in `[Poll: Lunch?]`."""
    shown = ", ".join(filter(None, details))
    return f"[{kind}: {shown}]" if shown else f"[{kind}]"


def block_quote(text: str, sign: str = "> ") -> str:
    return "\n".join(sign + line for line in text.splitlines())


def poll(question: str, answers: Iterable[tuple[str, int | None]]) -> str:
    """`answers` are each one's words and number of votes."""
    shown = (f"{text} (votes: {votes})" if votes else text for text, votes in answers)
    return tagged("Poll", f"{question} {' / '.join(shown)}")


def with_shared(text: str, shared: Sequence[Quote]) -> str:
    return lines(text, *(f"[{one.author}] {one.text}".rstrip() for one in shared))


def whole(
    message_id: str, author: str, text: str, files: tuple[Json, ...], shared: Sequence[Quote]
) -> Quote:
    """An earlier message as one quotation, with all that it passed on or previewed."""
    files += tuple(file for one in shared for file in one.files)
    return Quote(message_id, author, with_shared(text, shared), files)
