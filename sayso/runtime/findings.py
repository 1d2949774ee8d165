"""What a check of the set-up found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    """Public, for `Channel.check`. With a `warning` Sayso works, but less well than it could."""

    status: Literal["ok", "warning", "problem"]
    text: str
    fix: str | None = None
    key: str | None = None  # The setting that holds a refused token, so that `init` asks again.
