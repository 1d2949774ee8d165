"""In-memory caches of bounded size, for channels."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from sayso.channels.port import RateLimited

V = TypeVar("V")


class BoundedCache(OrderedDict[str, V]):
    """A dictionary that drops the entry that was set longest ago when it is full."""

    def __init__(self, size: int = 4096) -> None:
        super().__init__()
        self._size = size

    def __setitem__(self, key: str, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._size:
            self.popitem(last=False)


class RateLimits:
    """Remembers the platform's rate limits, so that other chats under a limit do not hit it too."""

    def __init__(self) -> None:
        self._until: BoundedCache[float] = BoundedCache()

    @contextmanager
    def obeyed(self, scope: str) -> Iterator[None]:
        """Raise `RateLimited` if this scope is limited, and remember any new limit."""
        if (wait := self._until.get(scope, 0) - time.monotonic()) > 0:
            raise RateLimited(wait)
        try:
            yield
        except RateLimited as limit:
            self._until[scope] = time.monotonic() + limit.wait
            raise
