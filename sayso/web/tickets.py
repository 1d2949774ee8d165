"""Tickets, with which an `EventSource` opens one stream although it cannot send a header.

A ticket is signed and not stored, so every node accepts it. It is bound to one URL, and to the
token that asked for it. It holds its expiry, that token's hash, the tenant and a nonce.
"""

import hmac
import secrets
from dataclasses import dataclass
from urllib.parse import parse_qsl

import orjson
from werkzeug.exceptions import Unauthorized

from sayso.runtime.core import clock
from sayso.runtime.core.encryption import Cipher

SECONDS = 60
PARAMETER, POSITION = "ticket", "lastEventId"  # The signature leaves out these query parameters.


@dataclass(frozen=True, slots=True)
class Ticket:
    expires_at: int
    token_hash: str  # Empty for the admin token.
    tenant: str


def issue(cipher: Cipher, ticket: Ticket, path: str, query: str) -> str:
    parts = (ticket.expires_at, ticket.token_hash, ticket.tenant.encode().hex())
    claims = ".".join((*map(str, parts), secrets.token_hex(6)))
    return f"{claims}.{_signature(cipher, claims, path, query)}"


def read(cipher: Cipher, text: str, path: str, query: str) -> Ticket:
    """Check a ticket against the URL that it came with, or raise `Unauthorized`."""
    claims, _, signature = text.rpartition(".")
    expected = _signature(cipher, claims, path, query)
    if not hmac.compare_digest(signature.encode(errors="replace"), expected.encode()):
        raise Unauthorized("That ticket is not for this stream.")
    expires_at, token_hash, tenant, _ = claims.split(".")
    if int(expires_at) <= clock.now():
        raise Unauthorized("That ticket has expired. Ask for another.")
    return Ticket(int(expires_at), token_hash, bytes.fromhex(tenant).decode())


def _signature(cipher: Cipher, claims: str, path: str, query: str) -> str:
    pairs = sorted(pair for pair in parse_qsl(query) if pair[0] not in (PARAMETER, POSITION))
    return cipher.sign(orjson.dumps(["stream ticket", claims, path, pairs]).decode())
