"""Checks each address at the moment it is dialled, so that DNS rebinding cannot work."""

import errno
import socket
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp


@dataclass
class AddressCheck:
    is_permitted: Callable[[str], bool]
    has_refused: bool = False

    def create_socket(self, info: aiohttp.AddrInfoType) -> socket.socket:
        """The `socket_factory` for an aiohttp connector."""
        family, kind, protocol, _, (address, *_) = info
        if not self.is_permitted(address):
            self.has_refused = True
            raise OSError(errno.EACCES, "not a public address")
        return socket.socket(family, kind, protocol)

    def explains(self, error: BaseException) -> bool:
        """Whether a request failed because this check refused its addresses."""
        return self.has_refused and getattr(error, "errno", None) == errno.EACCES
