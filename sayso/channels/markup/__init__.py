"""Markdown, parsed once, split as a tree and rendered for each platform."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Part:
    """One message. Either form fits the platform's limit."""

    plain: str  # Sent when `rich` is None, as it is after the platform has refused the markup.
    rich: Any = None  # The platform's own form, as JSON values.
