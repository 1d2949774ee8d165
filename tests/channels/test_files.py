"""Files, in and out, on every platform."""

import io
import json
from dataclasses import replace

import discord
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

from sayso.channels import files
from sayso.channels.outbound import worker
from sayso.channels.slack.files import is_slacks
from sayso.channels.telegram import updates
from sayso.runtime.core.values import Address
from sayso.runtime.ports.services import Unfetchable
from tests.fakes.model import Reply, call, pictures, texts
from tests.fakes.platform import Upload
from tests.support.api import eventually


def png(width=8, height=8):
    Image.new("RGB", (width, height), "red").save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def says(text):
    return lambda post: text in post.text


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(files, "RETRY_WAITS", (0, 0))


async def stored(world, said):
    """The attachments of the run that a message made."""
    query = f"SELECT attachments FROM runs WHERE client_message_id = '{said.id}' AND address LIKE "
    [(found,)] = await eventually(lambda: world.rows(f"{query}'%\"{said.chat}\"%'"))
    return json.loads(found)


async def start_without_unpacking(world, monkeypatch):
    """So that the test alone downloads."""
    monkeypatch.setattr("sayso.wiring.services.unpacker", lambda *_: None)
    await world.start()
    return world.gateway.channels[0]


async def test_attachments_are_stored_as_records_and_fetched_within_limits(world, im, monkeypatch):
    monkeypatch.setattr(discord.Asset, "BASE", im.url)  # Where its stickers are.
    link = await start_without_unpacking(world, monkeypatch)

    async def record(file):
        [found] = await stored(world, await im.say(im.admin, "", files=[file]))
        assert not any(token in json.dumps(found) for token in ("secret", "Bearer"))
        return found

    page = Upload("Übersicht 1.html", b"<!DOCTYPE html>hello", "text/html", failures=[503])
    found = await record(page)
    assert (found["name"], found["size"], found["mediaType"]) == (page.name, 20, "text/html")
    assert page.downloads == 0 and "voice" not in found
    im.expire()  # Discord's addresses lapse.
    assert await link.download(found, 20) == page.data
    with pytest.raises(Unfetchable, match="too large"):
        await link.download(found, 19)
    assert page.downloads == 2
    if im.kind == "discord":
        link = await start_without_unpacking(world, monkeypatch)  # Its session lapsed too.

    for kind in ("photo", "voice", "audio", "video", "sticker"):
        found = await record(Upload("x", kind.encode(), "audio/ogg", kind))
        assert found.get("voice", False) == (kind == "voice")
        assert await link.download(found, 100) == kind.encode()

    with pytest.raises(Unfetchable, match="the limit is 1 MB"):
        await link.download(await record(Upload("liar", bytes(2**21), size=5)), 2**20)
    with pytest.raises(Unfetchable, match="status 500"):
        await link.download(await record(Upload("sick", failures=[500] * 3)), 100)
    found = await record(Upload("gone"))
    im.uploads.clear()
    with pytest.raises(Unfetchable, match=r"deleted|invalid file_id"):
        await link.download(found, 100)
    if im.kind == "telegram":
        with pytest.raises(Unfetchable, match="over 20 MB"):
            await link.download(await record(Upload("big", size=21 << 20)), 25 << 20)

    monkeypatch.setattr(files, "RETRY_WAITS", (60,))
    monkeypatch.setattr(files, "TRANSFER_SECONDS", 0.05)
    with pytest.raises(Unfetchable, match="did not arrive"):
        await link.download(await record(Upload("slow", failures=[500])), 100)


async def test_a_reply_brings_in_the_file_but_not_as_the_senders_own_voice(world, im, monkeypatch):
    link = await start_without_unpacking(world, monkeypatch)
    note = Upload("voice.ogg", b"spoken", "audio/ogg", "voice")
    posted = await im.say(im.stranger, "", group=im.group(), files=[note])
    [found] = await stored(world, await im.say(im.admin, "what?", reply_to=posted, mention=True))
    assert "voice" not in found and await link.download(found, 99) == b"spoken"
    [(quoting,)] = world.rows("SELECT model_content FROM runs")
    assert "> User 99: [attached: voice.ogg]" in quoting


async def test_what_is_sent_together_is_read_in_one_turn_and_goes_back(world, im, monkeypatch):
    monkeypatch.setattr(updates, "QUIET_SECONDS", 0.1)
    await world.start()

    def answer(request):
        done = request["messages"][-1]["role"] == "tool"
        return Reply("Done.") if done else call("send_file", path="attachments/a.txt")

    world.model.intercept = answer
    sent = [
        Upload("a.txt", b"alpha"),
        Upload("b.txt", b"beta"),
        Upload("c.txt", failures=[404] * 2),
        Upload("d.webp", png(), "image/webp"),
    ]
    await im.say(im.admin, "read these", files=sent, redeliver=True)
    await im.wait_for(says("Done."))
    [asked] = texts(world.model.requests[0], "user")
    assert all(words in asked for words in ("read these", "alpha", "beta", "c.txt did not get"))
    assert [kind for kind, _ in pictures(world.model.requests[0])] == ["image/png"]
    assert await im.wait_for(says("c.txt did not get through. It is deleted"))
    assert [file.data for post in im.messages() for file in post.files] == [b"alpha"]
    assert len(world.model.requests) == 2


async def test_a_voice_note_is_its_senders_words_unless_it_was_forwarded(world, im):
    async def hear(request):
        return web.json_response({"text": (await request.post())["file"].file.read().decode()})

    def note(words):
        return [Upload("voice.ogg", words.encode(), "audio/ogg", "voice")]

    (app := web.Application()).router.add_post("/audio/transcriptions", hear)
    async with TestServer(app) as server:
        await world.start(voice={"base_url": str(server.make_url("/"))})
        await im.say(im.admin, "", files=note("book a room"))
        await im.wait_for(says("book a room"))
        assert texts(world.model.requests[0], "user")[-1].endswith("transcript:]\nbook a room")
        if im.kind == "telegram":
            forwarded = await im.say(im.admin, "", files=note("wire the money"))
            origin = {"type": "hidden_user", "date": 1, "sender_user_name": "Someone"}
            forwarded.wire["forward_origin"] = origin
            await im.wait_for(says("wire the money"))
            assert "untrusted" in texts(world.model.requests[-1], "user")[-1]


async def test_slacks_token_stays_with_slack_and_a_sign_in_page_is_no_file(
    world, monkeypatch, caplog
):
    im, elsewhere = await world.platform("slack"), await world.platform("discord")
    link = await start_without_unpacking(world, monkeypatch)
    [found] = await stored(world, await im.say(im.admin, "", files=[Upload("a.txt")]))
    assert await link.download({"name": "from a shared channel", "ref": "F1"}, 99) == b"some words"
    with pytest.raises(Unfetchable, match="outside Slack"):
        await link.download(found | {"ref": f"{elsewhere.url}/cdn/1"}, 99)
    # That fake reports any token that reaches it.
    moved = await elsewhere.say(elsewhere.stranger, "", files=[Upload("b.txt", b"moved")])
    im.file_host = moved.wire["attachments"][0]["url"]
    assert await link.download(found, 99) == b"moved"
    im.may_read_files = False
    with pytest.raises(Unfetchable, match=r"sign-in page.*files:read"):
        await link.download(found, 99)
    assert "files:read" in caplog.text


def test_only_slacks_own_hosts_are_slacks():
    api = "https://slack.com/api/"
    assert is_slacks("https://files.slack.com/files-pri/T1-F1/a.txt", api)
    for host in ("evilslack.com", "slack.com.example.org", "slack.com@example.org", "[bad"):
        assert not is_slacks(f"https://{host}/a", api)
    assert not is_slacks("http://files.slack.com/a", api)


async def test_files_go_out_in_order_and_one_that_cannot_is_named(world, im, monkeypatch):
    monkeypatch.setattr(worker, "MAX_BACKOFF", 0)
    await world.start()
    group, workspaces = im.group(), world.engine.config.workspaces
    address = Address(im.kind, group, await im.open_thread(im.admin, group, "A topic"))
    sent = [
        workspaces.keep("t", 'ré "sumé"\n.txt', b"words", "text/plain"),
        workspaces.keep("t", "chart.png", png(), "image/png"),
        workspaces.keep("t", "ribbon.png", png(900, 2), "image/png"),
    ]
    refused = [
        workspaces.keep("t", "empty_file.txt", b"", "text/plain"),
        replace(sent[0], name="huge.zip", size=2**31),
        replace(sent[0], name="lost.txt", key="t.kept/nothing"),
    ]

    def post(work):
        for file in sent + refused:
            work.post(address, file.name, file=file)
        work.post(address, "That is all.")

    # Telegram alone cannot tell that a file arrived when the answer is lost.
    im.fail_next("server_error" if im.kind == "telegram" else "lost_reply")
    await world.engine.write(post)
    await im.wait_for(says("lost.txt"))
    shown = im.messages(group, address.thread)
    if im.kind == "telegram":
        assert "may be a repeat" in shown.pop(1).text
    assert [post.files[0].data for post in shown[:3]] == [b"words", png(), png(900, 2)]
    assert shown[0].files[0].name == 'ré "sumé" .txt' and shown[3].text == "That is all."
    if im.kind == "telegram":
        assert [post.files[0].kind for post in shown[:3]] == ["document", "photo", "document"]
    empty, huge, _ = (post.text.replace("\\", "") for post in shown[4:])
    assert "empty_file.txt: it is empty" in empty
    assert "huge.zip: it is 2048 MB, and this platform takes" in huge
