"""What a person sees when an extra is absent."""

import base64
import os
import sys
import tomllib
from pathlib import Path

from aiohttp import web
from aiohttp.test_utils import TestServer
from packaging.requirements import Requirement

from tests.fakes.model import call
from tests.support import documents
from tests.support.api import at, eventually

COMMAND = "'sayso[documents]' and try again."


def test_the_base_install_brings_no_part_of_an_extra():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    base = {Requirement(line).name for line in project["dependencies"]}
    for extra, lines in project["optional-dependencies"].items():
        assert not base & {Requirement(line).name for line in lines}, extra


def hide_parsers(folder, monkeypatch):
    """From the child processes, which is where they are imported."""
    hidden = "import sys; sys.modules.update(anydoc=None)"
    (folder / "sitecustomize.py").write_text(hidden)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


async def test_a_file_and_a_page_each_give_the_command(world, monkeypatch):
    hide_parsers(world.folder, monkeypatch)

    async def page(request):
        return web.Response(text="<p>Words</p>", content_type="text/html")

    (app := web.Application()).router.add_get("/", page)
    api = await world.start(web={"search": "off", "allow_private": ["127.0.0.1"]})
    async with TestServer(app, host="127.0.0.1") as site:
        url = str(site.make_url("/"))
        world.model.on(url, call("web_fetch", url=url), "sorry")
        world.model.on("again", call("read_file", path="attachments/a.docx"), "sorry")
        word = {"name": "a.docx", "data": base64.b64encode(documents.docx()).decode()}
        session = "new"
        for body in (
            {"content": "see", "attachments": [word]},
            {"content": "again"},
            {"content": url},
        ):
            frames = await api.frames(at(session, "chat?stream=true&sse=sync"), body)
            [notice] = [frame.data["text"] for frame in frames if frame.type == "notice"]
            assert sys.executable in notice and notice.endswith(COMMAND)
            session = frames[-1].data


async def test_a_knowledge_folder_is_read_again_once_the_extra_is_there(world, monkeypatch):
    (world.folder / "notes").mkdir()
    (world.folder / "notes" / "a.pdf").write_bytes(documents.pdf("Tides"))
    with monkeypatch.context() as for_now:
        hide_parsers(world.folder, for_now)
        await world.start(knowledge={"folders": {"notes": {"path": "notes"}}})
        [(problem,)] = await eventually(
            lambda: world.rows("SELECT problem FROM documents WHERE problem != ''")
        )
    assert problem.endswith(COMMAND)
    await world.start()
    await eventually(lambda: world.rows("SELECT 1 FROM passages"))
