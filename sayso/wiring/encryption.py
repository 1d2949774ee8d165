"""The check, at each start, that this node's key is the one that the stored secrets are under."""

import asyncio

from sayso import datadir
from sayso.adapters import stored_secrets
from sayso.adapters.backups import LocalBackups
from sayso.config import Settings
from sayso.runtime.core import clock
from sayso.runtime.core.encryption import Cipher
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.ports.store import Above, Store, Tx, get_preference


async def check_key(settings: Settings, store: Store, cipher: Cipher, node_id: str | None) -> None:
    """Raises `CannotStart` for the wrong key. The first start encrypts what was stored in clear."""
    path = settings.data_dir / datadir.KEY_FILE
    known = await store.read(lambda tx: get_preference(tx, stored_secrets.FINGERPRINT))
    if known == cipher.fingerprint:
        return
    if known is None:  # The fingerprint is stored last, so a start that is cut off does this again.
        await asyncio.to_thread(LocalBackups(settings.data_dir).encrypt, cipher)
        found = await store.write(lambda tx: stored_secrets.encrypt_clear(tx, cipher), aside=True)
        # The token of a run that has ended may be left in the file's unused space.
        if found or await store.read(lambda tx: bool(tx.runs.pluck("id", limit=1))):
            try:
                await store.purge(rewrite=True)
            except StoreUnavailable as error:
                why = "Secrets that were stored in clear could not be overwritten."
                raise datadir.CannotStart(f"{why} {error}") from None

    def adopt(tx: Tx) -> None:
        tx.lock("start")
        if (stored := get_preference(tx, stored_secrets.FINGERPRINT)) == cipher.fingerprint:
            return
        others = [n.name for n in tx.nodes.find(expires_at=Above(clock.now())) if n.id != node_id]
        if stored and others:
            raise datadir.CannotStart(
                f"The key in {path} is not the one that {', '.join(others)} uses. "
                "Give every node the same data_dir, or a copy of that node's file."
            )
        if lost := stored_secrets.unreadable(tx, cipher):
            raise datadir.CannotStart(
                f"The key in {path} does not decrypt the secrets in the database ({len(lost)}). "
                "Put the right file there. If it is lost, run `sayso reset-key`."
            )
        stored_secrets.adopt(tx, cipher)

    await store.write(adopt, aside=True)
