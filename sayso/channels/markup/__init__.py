"""Turns Markdown into each platform's messages.

`parse.py` turns Markdown into styled spans, `split.py` cuts the spans into messages that fit, and
the module of each platform renders those messages.
"""

from dataclasses import dataclass
from typing import Any

from sayso.runtime.core.values import Mention


@dataclass(frozen=True, slots=True)
class Part:
    """One platform message. Both its plain and its rich form fit the platform's limit."""

    plain: str  # This is sent if `rich` is None, or if the platform has refused the markup.
    rich: Any = None  # The platform's own format, as JSON values.
    mentions: tuple[Mention, ...] = ()  # Whom the rich form notifies.
