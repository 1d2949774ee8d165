"""Scanned pages reach a model as pictures, by every way in."""

import base64
import io
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

from sayso.adapters.knowledge.folders import text_in
from sayso.runtime.core.errors import Invalid
from tests.fakes.model import call
from tests.support import documents


def pages_seen(request):
    """The page numbers, which `documents.scan` paints as shades of grey."""
    found = re.findall(r"data:image/jpeg;base64,([\w+/=]+)", str(request))
    images = (Image.open(io.BytesIO(base64.b64decode(data))) for data in found)
    return [round(image.getpixel((99, 99))[0] / 20) for image in images]


async def test_an_attached_scan_is_shown_five_pages_at_a_time(world):
    api = await world.start()
    file = {"name": "a.pdf", "data": base64.b64encode(documents.scan(7)).decode()}
    run = await api.chat("see", attachments=[file])
    request = world.model.requests[-1]
    assert pages_seen(request) == [1, 2, 3, 4, 5]
    offset = int(re.search(r"offset=(\d+) reads on", str(request))[1])
    world.model.on("more", call("read_file", path="attachments/a.pdf", offset=offset), "done")
    await api.chat("more", run["sessionId"])
    assert pages_seen(world.model.requests[-1]) == [1, 2, 3, 4, 5, 6, 7]


async def test_a_fetched_scan_is_shown(world):
    async def scan(request):
        return web.Response(body=documents.scan(2), content_type="application/pdf")

    (app := web.Application()).router.add_get("/", scan)
    api = await world.start(web={"search": "off", "allow_private": ["127.0.0.1"]})
    async with TestServer(app, host="127.0.0.1") as site:
        world.model.on(url := str(site.make_url("/")), call("web_fetch", url=url), "done")
        await api.chat(url)
    assert pages_seen(world.model.requests[-1]) == [1, 2]


async def test_the_knowledge_base_says_that_it_cannot_search_a_scan():
    with pytest.raises(Invalid, match="scan"):
        await text_in(documents.scan(), "a.pdf")
