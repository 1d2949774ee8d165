"""Handles deliveries to a schedule's webhook. Each must be signed, and starts at most one run.

The body is passed to the model as untrusted data.
"""

import base64
import hashlib
import hmac
import re
from collections.abc import Mapping
from functools import partial

from sayso.runtime.core import clock
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.errors import Conflict, OverLimit, Refused
from sayso.runtime.core.records import Occurrence
from sayso.runtime.ports.store import Between, Store
from sayso.runtime.schedules import launch, operations
from sayso.runtime.unit_of_work import Transactions, UnitOfWork

MAX_BODY_BYTES = 128 * 2**10
MAX_PER_MINUTE = 30
TOLERANCE_SECONDS = 300
_BAD_SIGNATURE = "The signature is wrong, or there is no such webhook."


class Unsigned(Refused):
    """The delivery has no valid signature."""


async def deliver(
    store: Store,
    transactions: Transactions,
    cipher: Cipher,
    schedule_id: str,
    headers: Mapping[str, str],
    body: bytes,
) -> str:
    """Start a run for a delivery, and return the run's id. Header names must be in lower case.

    A refused delivery is not recorded as handled, so it can be sent again.
    """
    found = await store.read(lambda tx: tx.schedules.get(id=schedule_id))
    key = _verify(operations.secret(cipher, found) if found else None, headers, body)
    try:
        return await transactions.write(
            partial(_accept, schedule_id, key, body), order_key=schedule_id
        )
    except Refused as refusal:
        await transactions.write(partial(_report, schedule_id, refusal))
        raise


def _verify(secret: str | None, headers: Mapping[str, str], body: bytes) -> str:
    """Check the signature, and return an idempotency key that is made only from signed data."""
    if signatures := headers.get("webhook-signature"):
        name, stamp = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
        if not (name and re.fullmatch(r"[0-9]{1,12}", stamp)):
            raise Unsigned("Send webhook-id, and webhook-timestamp in seconds since 1970.")
        if abs(clock.now() - int(stamp)) > TOLERANCE_SECONDS:
            raise Unsigned(f"webhook-timestamp is over {TOLERANCE_SECONDS} s from our clock.")
        key = base64.b64decode((secret or "").removeprefix(operations.SECRET_PREFIX))
        identity = b"id:" + name.encode()
        signed = hmac.digest(key, f"{name}.{stamp}.".encode() + body, "sha256")
        expected = b"v1," + base64.b64encode(signed)
    elif signatures := headers.get("x-hub-signature-256"):
        identity = b"body:" + body  # GitHub signs neither a delivery id nor a time.
        expected = b"sha256=" + hmac.digest((secret or "").encode(), body, "sha256").hex().encode()
    else:
        raise Unsigned("Sign the delivery, with webhook-signature or X-Hub-Signature-256.")
    if not (secret and any(hmac.compare_digest(s, expected) for s in signatures.encode().split())):
        raise Unsigned(_BAD_SIGNATURE)
    return hashlib.sha256(identity).hexdigest()[:32]


def _accept(schedule_id: str, key: str, body: bytes, work: UnitOfWork) -> str:
    if (schedule := work.tx.schedules.lock(id=schedule_id)) is None:
        raise Unsigned(_BAD_SIGNATURE)
    occurrences = work.tx.occurrences
    if (earlier := occurrences.get(schedule_id=schedule_id, key=key)) and earlier.run_id:
        return earlier.run_id
    if schedule.status != "active":
        raise Conflict("This webhook is paused.")
    minute = Between(work.now - 60, work.now + 60)  # Later ones come from a clock that was ahead.
    recent = occurrences.count(schedule_id=schedule_id, created_at=minute)
    if recent >= MAX_PER_MINUTE:
        raise OverLimit(f"A webhook takes at most {MAX_PER_MINUTE} deliveries a minute.")
    occurrence = Occurrence(
        tenant=schedule.tenant,
        schedule_id=schedule_id,
        key=key,
        due_at=work.now,
        created_at=work.now,
    )
    return launch.start(work, schedule, occurrence, body.decode("utf-8-sig", "replace"))


def _report(schedule_id: str, refusal: Refused, work: UnitOfWork) -> None:
    if schedule := work.tx.schedules.lock(id=schedule_id, status="active"):
        launch.report(work, schedule, refusal)
