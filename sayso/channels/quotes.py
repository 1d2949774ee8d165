"""Helpers with which the platforms' parsers describe a message's content in text for the model."""

from collections.abc import Iterable, Sequence

from sayso.channels.port import Quote
from sayso.runtime.core.values import Json

PREVIEW = "Link preview"


def forwarded_from(author: str | None) -> str:
    return f"Forwarded from {author}" if author else "Forwarded"


def lines(*parts: str | None) -> str:
    """Join the parts that are not empty, one to a line."""
    return "\n".join(filter(None, parts))


def describe_link(label: str | None, url: str | None) -> str:
    """Return a link's label together with its URL, which a person would see by pointing at it."""
    return f"{label} ({url})" if label and url and label != url else label or url or ""


def describe_content(kind: str, *details: str | None) -> str:
    """Describe content that is not running text, as in `[Poll: Lunch?]`."""
    shown = ", ".join(filter(None, details))
    return f"[{kind}: {shown}]" if shown else f"[{kind}]"


def block_quote(text: str, sign: str = "> ") -> str:
    return "\n".join(sign + line for line in text.splitlines())


def poll(question: str, answers: Iterable[tuple[str, int | None]]) -> str:
    """Describe a poll. `answers` holds the text and the number of votes of each answer."""
    shown = (f"{text} (votes: {votes})" if votes else text for text, votes in answers)
    return describe_content("Poll", f"{question} {' / '.join(shown)}")


def with_shared(text: str, shared: Sequence[Quote]) -> str:
    """Return a message's text, followed by the forwards and previews that it shows."""
    return lines(text, *(f"[{quote.author}] {quote.text}".rstrip() for quote in shared))


def as_quote(
    message_id: str, author: str, text: str, files: tuple[Json, ...], shared: Sequence[Quote]
) -> Quote:
    """Return an earlier message as one quote, including its forwards and previews."""
    files += tuple(file for quote in shared for file in quote.files)
    return Quote(message_id, author, with_shared(text, shared), files)
