"""Deliveries to a schedule's webhook: signed, each taken once, and never trusted."""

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
_WRONG = "The signature is wrong, or there is no such webhook."


class Unsigned(Refused):
    """Nothing shows that the delivery comes from someone who holds the secret."""


async def deliver(
    store: Store,
    transactions: Transactions,
    cipher: Cipher,
    schedule_id: str,
    headers: Mapping[str, str],
    body: bytes,
) -> str:
    """The id of its run. A delivery that is refused is not used up, so it can be sent again.

    The names of `headers` are in lower case.
    """
    found = await store.read(lambda tx: tx.schedules.get(id=schedule_id))
    key = _verified_key(operations.secret(cipher, found) if found else None, headers, body)
    try:
        return await transactions.write(
            partial(_take, schedule_id, key, body), order_key=schedule_id
        )
    except Refused as refusal:
        await transactions.write(partial(_report, schedule_id, refusal))
        raise


def _verified_key(secret: str | None, headers: Mapping[str, str], body: bytes) -> str:
    """What tells this delivery from others. It is made only of what the signature covers."""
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
        identity = b"body:" + body  # GitHub signs neither its delivery's id nor a time.
        expected = b"sha256=" + hmac.digest((secret or "").encode(), body, "sha256").hex().encode()
    else:
        raise Unsigned("Sign the delivery, with webhook-signature or X-Hub-Signature-256.")
    if not (secret and any(hmac.compare_digest(s, expected) for s in signatures.encode().split())):
        raise Unsigned(_WRONG)
    return hashlib.sha256(identity).hexdigest()[:32]


def _take(schedule_id: str, key: str, body: bytes, work: UnitOfWork) -> str:
    if (schedule := work.tx.schedules.lock(id=schedule_id)) is None:
        raise Unsigned(_WRONG)
    occurrences = work.tx.occurrences
    if (earlier := occurrences.get(schedule_id=schedule_id, key=key)) and earlier.run_id:
        return earlier.run_id
    if schedule.status != "active":
        raise Conflict("This webhook is paused.")
    minute = Between(work.now - 60, work.now + 60)  # Later ones are from a clock that was ahead.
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
