"""What a channel remembers for a while, in bounded memory."""

import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from sayso.channels.port import RateLimited

V = TypeVar("V")


class Recent(OrderedDict[str, V]):
    """A cache that forgets its oldest entries."""

    def __init__(self, size: int = 4096) -> None:
        super().__init__()
        self._size = size

    def __setitem__(self, key: str, value: V) -> None:
        super().__setitem__(key, value)
        self.move_to_end(key)
        if len(self) > self._size:
            self.popitem(last=False)


class Waits:
    """Remembers stated waits, so that other chats under the same limit do not run into it."""

    def __init__(self) -> None:
        self._until: Recent[float] = Recent()

    @contextmanager
    def obeyed(self, scope: str) -> Iterator[None]:
        if (wait := self._until.get(scope, 0) - time.monotonic()) > 0:
            raise RateLimited(wait)
        try:
            yield
        except RateLimited as limit:
            self._until[scope] = time.monotonic() + limit.wait
            raise
