"""What reading large and hostile documents does to other chats.

.venv/bin/python -m bench.files
"""

import asyncio
import io
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
import openpyxl

from tests.support import documents
from tests.support.api import at
from tests.support.world import World


async def turns(api, more):
    times = []
    while more(times):
        began = time.monotonic()
        await api.chat("hi")
        times.append(1000 * (time.monotonic() - began))
    return f"median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms"


async def attach(api, name, data):
    form, began = aiohttp.FormData(), time.monotonic()
    form.add_field("attachments", data, filename=name)
    run = await api.data("POST", at("new", "chat"), data=form)
    return f"answered in {time.monotonic() - began:.2f} s, ending {run['content'][-60:]!r}"


def rows(count):
    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
    for n in range(count):
        sheet.append([n, f"Name {n}", 1.5 * n, 4, 5, 6, 7, "x"])
    book.save(out := io.BytesIO())
    return out.getvalue()


async def main(folder):
    samples = {
        "one-page.pdf": documents.pdf("Some words on a page."),
        "short.docx": documents.docx(),
        "short.xlsx": documents.xlsx(),
        "short.html": b"<html><p>Some words on a page.</p></html>",
        "50000-rows.xlsx": rows(50_000),
        "3000-pages.pdf": documents.pdf(*["Some words on a page. " * 100] * 3000),
        "20-megabytes.txt": "Ein Wort, zwölf Wörter.\n".encode() * 800_000,
        "unpacks-to-2-gigabytes.docx": documents.archive("word/document.xml", 2000),
    }
    async with World(folder) as world:
        api = await world.spawn(
            limits={"daily_tokens_per_user": "off", "messages_per_minute": "off"}
        )
        await api.chat("warm")
        print(f"Alone: {await turns(api, lambda times: len(times) < 200)}")
        for name, data in samples.items():
            sent = asyncio.create_task(attach(api, name, data))
            beside = await turns(api, lambda _, sent=sent: not sent.done())
            print(f"Beside {name}: {beside}. It was {await sent}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch)))
