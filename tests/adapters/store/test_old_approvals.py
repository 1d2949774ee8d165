"""Grants and open cards in database format 0005, which recorded no files and no tool versions.

The fixture holds a grant for `bash job.sh`, and an open card for writing `n.txt`.
"""

import contextlib
import gzip
import sqlite3
import time

import pytest

from tests.adapters.store.test_old_formats import FIXTURES
from tests.fakes.model import call
from tests.runtime.approvals.test_binding import approve


@pytest.mark.parametrize("changed_since", [False, True])
async def test_they_hold_unless_their_files_have_changed_since(world, changed_since):
    world.data.mkdir()
    stored = gzip.decompress((FIXTURES / "approvals-0005.db.gz").read_bytes())
    (world.data / "sayso.db").write_bytes(stored)
    (site := world.folder / "site").mkdir()
    (site / "job.sh").write_text("echo ran >> log\n")
    (site / "n.txt").write_text("earlier")
    given = time.time() + (-60 if changed_since else 60)
    with contextlib.closing(sqlite3.connect(world.data / "sayso.db")) as file, file:
        file.execute("UPDATE decisions SET expires_at = 1e11, created_at = ?", (given,))
        file.execute("UPDATE grants SET created_at = ?", (given,))
    if world.database_url:
        world.configure()
        assert (await world.command("move"))[0] == 0
    api = await world.start(workspaces={"site": {"path": "site"}})
    world.model.on("granted", call("shell", command="bash job.sh"), "done")
    status = "PAUSED" if changed_since else "COMPLETED"
    assert (await approve(api, (await api.pending())[0]))["status"] == status
    assert (await api.chat("granted"))["status"] == status
    assert (site / "n.txt").read_text() == ("earlier" if changed_since else "approved")
    assert (site / "log").exists() != changed_since
