"""Authenticates the deliveries to a schedule's webhook, and recognises duplicates.

A delivery is signed with the webhook's secret, or carries that secret as a bearer token. Its body
is passed to the model as untrusted data.
"""

import base64
import hashlib
import hmac
import re
from collections.abc import Mapping
from functools import partial

from sayso.runtime.core import clock
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.errors import Conflict, Refused
from sayso.runtime.core.records import Occurrence
from sayso.runtime.core.values import new_id
from sayso.runtime.ports.store import Below, Between, Store
from sayso.runtime.schedules import launch, operations
from sayso.runtime.schedules.scheduler import HISTORY_SECONDS
from sayso.runtime.unit_of_work import Transactions, UnitOfWork

MAX_BODY_BYTES = 128 * 2**10
# Alertmanager and Grafana send a body again as a reminder, by default after five minutes at the
# soonest. Before this time, an unsigned body that is sent again is taken for a retry.
REPEAT_SECONDS = 180
TOLERANCE_SECONDS = 300
_BAD_SIGNATURE = "The signature or token is wrong, or there is no such webhook."
_UNSIGNED = "unsigned:"  # Starts the key of an occurrence that is kept only as history.


class Unsigned(Refused):
    """The delivery has no valid signature or token."""


async def deliver(
    store: Store,
    transactions: Transactions,
    cipher: Cipher,
    schedule_id: str,
    headers: Mapping[str, str],
    body: bytes,
) -> str:
    """Store a delivery, and return the id of its run. Header names must be in lower case.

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


def _verify(secret: str | None, headers: Mapping[str, str], body: bytes) -> str | None:
    """Authenticate a delivery. If it is signed, return an idempotency key made of signed data."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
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
    elif scheme.lower() == "bearer":
        if not (secret and hmac.compare_digest(token.strip().encode(), secret.encode())):
            raise Unsigned(_BAD_SIGNATURE)
        return None
    else:
        raise Unsigned(
            "Send the secret as a bearer token, or sign the delivery with webhook-signature or "
            "X-Hub-Signature-256."
        )
    if not (secret and any(hmac.compare_digest(s, expected) for s in signatures.encode().split())):
        raise Unsigned(_BAD_SIGNATURE)
    return hashlib.sha256(identity).hexdigest()[:32]


def _accept(schedule_id: str, key: str | None, body: bytes, work: UnitOfWork) -> str:
    if (schedule := work.tx.schedules.lock(id=schedule_id)) is None:
        raise Unsigned(_BAD_SIGNATURE)
    occurrences, last_run_id = work.tx.occurrences, schedule.last_run_id
    if key and (earlier := occurrences.get(schedule_id=schedule_id, key=key)) and earlier.run_id:
        return earlier.run_id
    if schedule.status != "active":
        raise Conflict("This webhook is paused.")
    occurrence = Occurrence(
        tenant=schedule.tenant,
        schedule_id=schedule_id,
        key=key or _UNSIGNED + new_id(),
        due_at=work.now,
        created_at=work.now,
    )
    text = body.decode("utf-8-sig", "replace")
    run_id = launch.deliver(work, schedule, occurrence, text, 0 if key else REPEAT_SECONDS)
    if not key and schedule.last_run_id != last_run_id:
        old, unsigned = Below(work.now - HISTORY_SECONDS), Between(_UNSIGNED, _UNSIGNED + "z")
        occurrences.delete(schedule_id=schedule_id, created_at=old, key=unsigned)
    return run_id


def _report(schedule_id: str, refusal: Refused, work: UnitOfWork) -> None:
    """Count a refused delivery in this hour's occurrence, and tell the webhook's creator."""
    if (schedule := work.tx.schedules.lock(id=schedule_id)) is None:
        return
    key = f"{_UNSIGNED}refused{work.now // 3600:.0f}"
    earlier = work.tx.occurrences.get(schedule_id=schedule_id, key=key)
    refused = Occurrence(
        tenant=schedule.tenant,
        schedule_id=schedule_id,
        key=key,
        due_at=earlier.due_at if earlier else work.now,
        missed=earlier.missed + 1 if earlier else 0,
        problem=work.secrets.mask(str(refusal)),
        created_at=work.now,
    )
    work.tx.occurrences.put(refused)
    if schedule.status == "active":
        launch.report(work, schedule, refusal)
