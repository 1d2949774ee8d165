"""What the tests of stored data share."""

import base64
import gzip
import hashlib
import hmac
import time
from pathlib import Path

from sayso.runtime.core import clock

SCHEDULES = "/api/v1/schedules"


def holders(folder, text):
    """The files under a folder that hold this text."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    needle = text if isinstance(text, bytes) else text.encode()
    return sorted(str(path.relative_to(folder)) for path in files if needle in path.read_bytes())


def attached(name, data):
    return [{"name": name, "data": base64.b64encode(data).decode()}]


def released_database(world):
    """Put a database in the last released format in the data folder."""
    world.data.mkdir(exist_ok=True)
    packed = Path(__file__).parents[1] / "fixtures" / "format-0005.db.gz"
    (world.data / "sayso.db").write_bytes(gzip.decompress(packed.read_bytes()))


async def deliver(api, hook, body=b"{}"):
    """Call a webhook as GitHub does. `hook` is the answer that made it, or renewed its secret."""
    signature = hmac.new(hook["secret"].encode(), body, hashlib.sha256).hexdigest()
    headers = {"X-Hub-Signature-256": f"sha256={signature}"}
    return await api.ask("POST", hook["webhookPath"], data=body, headers=headers, token=None)


def set_clock(monkeypatch, ahead):
    """Set the gateway's clock, which with PostgreSQL stands for the database's."""
    monkeypatch.setattr(clock, "now", lambda: time.time() + ahead)


async def faults(api):
    return (await api.data("GET", "/readyz", token=None)).get("faults", {})
