"""Files on their way to the model, and back to the person."""

import asyncio
import base64
import contextlib
import io
import sys
import wave

import pytest
from aiohttp import web

from sayso import config
from sayso.adapters import attachments, child_process
from sayso.adapters.models.vision import NO_VISION
from sayso.adapters.voice import local
from sayso.runtime.models.projection import PICTURE_TURNS
from tests.fakes import anthropic
from tests.fakes.model import API_KEY, Reply, call, pictures, texts
from tests.fakes.platform import Upload
from tests.support import documents
from tests.support.api import at, eventually
from tests.support.world import allow

PNG = documents.picture()


def file(name, data, **more):
    return {"name": name, "data": base64.b64encode(data).decode()} | more


def told(world, role="user"):
    return texts(world.model.requests[-1], role)[-1]


def saved(world):
    return {f.name: f.read_bytes() for f in (world.data / "workspaces").glob("*/attachments/*")}


async def notices(world, *files):
    body = {"content": "look", "attachments": files}
    frames = await world.api.frames(at("new", "chat?stream=true&sse=sync"), body)
    assert frames[-1].type == "complete" and told(world).startswith("look")
    return [frame.data["text"] for frame in frames if frame.type == "notice"]


def silence():
    with wave.open(out := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(3200))
    return out.getvalue()


async def test_a_file_from_a_chat_is_saved_read_and_sent_back(world, im):
    await world.start()
    send = call("send_file", path="attachments/to_do.txt")
    world.model.intercept = lambda r: Reply("There.") if texts(r, "tool") else send
    await im.say(im.admin, "mine", files=[Upload("to do.txt", b"buy milk")])
    await im.wait_for(lambda post: "There" in post.text)
    assert "buy milk" in told(world) and saved(world) == {"to_do.txt": b"buy milk"}
    sent = [f for post in im.messages(im.admin) if not post.author for f in post.files]
    assert [(f.name, f.data) for f in sent] == [("to_do.txt", b"buy milk")]


async def test_names_stay_in_their_folder_and_nothing_is_overwritten(world):
    api = await world.start()
    names = ("../../a.txt", "C:\\Users\\me\\a.txt", "a.txt", ".env", "$(x) \u202e;.sh", "é" * 250)
    run = await api.chat("one", attachments=[file(n, n.encode()) for n in names])
    await api.chat("again", run, attachments=[file("a.txt", b"a.txt")])
    assert saved(world).keys() == {"a.txt", "a-2.txt", "a-3.txt", "env", "x.sh", "é" * 75}
    assert set(saved(world).values()) == {name.encode() for name in names}


async def test_a_bad_file_costs_only_a_note_to_the_person_and_the_model(world):
    await world.start(files={"max_megabytes": 1})
    bad = {
        "too large": file("big.txt", bytes(2**20 + 1)),
        "encrypted": file("locked.pdf", documents.pdf("Secret", password="pw")),
        "unpacks to": file("bomb.docx", documents.archive("word/document.xml", 201)),
        "truncated": file("cut.png", documents.picture(size=(900, 900))[:300]),
        "is empty": file("export.pdf", b""),
        "without its content": {"name": "absent.txt"},
        "[voice]": file("note.wav", silence(), voice=True),
    }
    said = await notices(world, *bad.values(), file("good.txt", f"key {API_KEY}".encode()))
    for (cause, one), notice in zip(bad.items(), said, strict=True):
        assert cause in notice and one["name"] in notice and notice in told(world)
    assert "key [secret]" in told(world) and "big.txt" not in saved(world)


async def test_a_long_document_is_quoted_in_part_and_read_on_from_there(world):
    api, shown = await world.start(), attachments.SHOWN_CHARACTERS
    report = documents.pdf("a" * shown, "The end")
    run = await api.chat("read", attachments=[file("report.pdf", report)])
    assert f"offset={shown}" in told(world) and "The end" not in told(world)
    world.model.on("on", call("read_file", path="attachments/report.pdf", offset=shown), "ok")
    await api.chat("on", run)
    assert told(world, "tool") == "a" * len("[Page 1]\n") + "\n\n[Page 2]\nThe end"


async def test_other_chats_go_on_during_a_parse_and_stop_ends_it(world, monkeypatch):
    api, parsers, start = await world.start(), [], asyncio.create_subprocess_exec

    async def endless(*_, **options):
        parsers.append(await start("sleep", "600", **options))
        return parsers[-1]

    monkeypatch.setattr(child_process.asyncio, "create_subprocess_exec", endless)
    run = await api.submit("slow", attachments=[file("a.pdf", documents.pdf("A"))])
    await eventually(lambda: parsers)
    assert (await api.chat("hi"))["content"] == "echo: hi"
    await api.data("POST", at(run, "cancel"), {})
    await eventually(lambda: parsers[0].returncode is not None)
    assert (await api.chat("after", run))["status"] == "COMPLETED"


async def test_a_picture_goes_as_what_it_is_for_a_few_turns_and_can_be_looked_at_again(world):
    api = await world.start()
    run = await api.chat("see", attachments=[file("a.webp", PNG, mediaType="image/webp")])
    for _ in range(PICTURE_TURNS):
        assert pictures(world.model.requests[-1]) == [("image/png", PNG)]
        await api.chat("more", run)
    assert pictures(world.model.requests[-1]) == []
    both = Reply(calls=[("read_file", {"path": "attachments/a.webp"}), ("list_files", {})])
    world.model.on("again", both, "seen")
    assert (await api.chat("again", run))["content"] == "seen"
    assert pictures(world.model.requests[-1]) == [("image/png", PNG)]


async def test_anthropic_gets_pictures_from_people_and_from_tools(world):
    async with anthropic.FakeAnthropic() as claude:
        api = await world.start(models={"default": claude.settings})
        claude.will(anthropic.use("read_file", {"path": "attachments/a.jpg"}))
        assert (await api.chat("", attachments=[file("a.jpg", PNG)]))["content"] == "fine"
    assert anthropic.pictures(claude.requests[-1]) == [("image/png", PNG)] * 2
    assert claude.refusals == []


@pytest.mark.parametrize(
    ("status", "refusal", "blind"),
    [
        (400, "Invalid content type. image_url is only supported by certain models.", True),
        (404, "No endpoints found that support image input", True),
        (500, "image input is not supported - hint: you may need to provide the mmproj", True),
        (400, "Your picture may hold content that is not allowed.", False),
    ],
)
async def test_a_refused_picture_does_not_break_the_session(world, status, refusal, blind):
    api = await world.start()
    world.model.intercept = lambda r: Reply(refusal, status=status) if pictures(r) else None
    run = await api.chat("see", attachments=[file("a.png", PNG)])
    assert "cannot see the picture attachments/a.png" in run["content"]
    assert (await api.chat("hi", run))["content"] == "echo: hi"
    await api.chat("this?", run, attachments=[file("b.jpg", documents.picture("JPEG"))])
    assert len([r for r in world.model.requests if pictures(r)]) == (1 if blind else 2)


async def test_a_model_set_not_to_see_gets_a_note(world):
    api = await world.start(models={"default": world.model.settings | {"vision": False}})
    await api.chat("see", attachments=[file("a.png", PNG)])
    assert NO_VISION in told(world) and not any(map(pictures, world.model.requests))


async def test_send_file_sends_the_file_as_it_was_then_and_without_secrets(world):
    api = await world.start(guard=[allow("write_file")])
    writes = [("write_file", {"path": "a.md", "content": text}) for text in ("first", "second")]
    sends = [("send_file", {"path": path}) for path in ("a.md", "no.md", "../../sayso.db")]
    world.model.on("go", Reply(calls=[writes[0], *sends, writes[1]]), "done")
    run = await api.chat("go")
    _, sent, missing, outside, _ = texts(world.model.requests[-1], "tool")
    assert "Sent a.md" in sent and "No such file" in missing and "workspace" in outside
    next((world.data / "workspaces").glob("*/a.md")).write_text(f"key={API_KEY}")
    world.model.on("again", call("send_file", path="./a.md"), "done")
    for one, content in ((run, "first"), (await api.chat("again", run), "key=[secret]")):
        async with api.request("GET", f"/api/v1/runs/{one['runId']}/files/0") as response:
            assert await response.text() == content


async def test_cards_show_what_a_write_or_an_edit_would_change(world):
    api = await world.start()
    lines = "".join(f"line {n}\n" for n in range(1, 20_001)).encode()
    run = await api.chat("here", attachments=[file("long", lines), file("short", b"a\nb\n")])
    long, short = "attachments/long", "attachments/short"
    for reply, shown in (
        (
            call("write_file", path="new", content="x\n"),
            "/dev/null\n+++ new\n@@ -0,0 +1 @@\n+x",
        ),
        (call("write_file", path=short, content="a\nc\n"), " a\n-b\n+c"),
        (call("write_file", path=short, content="a\r\nb\r\n"), "-b\n+a\r"),
        (call("edit_file", path=long, old="line 15000\n", new="x\n"), "-line 15000\n+x\n line"),
    ):
        world.model.intercept = lambda _, reply=reply: reply
        asked = await api.chat("change it", run)
        [card] = [one for one in await api.pending() if one["runId"] == asked["runId"]]
        assert shown in card["diff"]
    assert saved(world) == {"long": lines, "short": b"a\nb\n"}


@contextlib.asynccontextmanager
async def transcriber(answers):
    """Gives its settings, and the forms that it got."""
    forms = []

    async def hear(request):
        assert request.headers["Authorization"] == "Bearer voice-key-1234"
        form = await request.post()
        sound = form["file"]
        key = "languages[]" if form["model"] == "gpt-transcribe" else "language"
        assert len(form) == 3
        forms.append((form["model"], form[key], sound.filename, sound.file.read()))
        return answers.pop(0)

    (app := web.Application()).router.add_post("/v1/audio/transcriptions", hear)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    try:
        yield {"base_url": url, "api_key": "voice-key-1234", "language": "de"}, forms
    finally:
        await runner.cleanup()


async def test_a_voice_note_is_transcribed_by_an_endpoint_or_its_failure_is_named(world):
    failures = {
        "No speech": web.json_response({"text": " "}),
        "api_key under [voice]": web.json_response({"error": "voice-key-1234?"}, status=401),
        "sent no transcript": web.Response(text="<html>", content_type="text/html"),
    }
    answers = [web.json_response({"text": "Ruf Ada an"}), *failures.values()]
    note = file("voice", silence(), voice=True)
    async with transcriber(answers) as (settings, forms):
        await world.start(voice=settings)
        assert await notices(world, note) == [] and told(world).endswith("\nRuf Ada an")
        assert forms == [("whisper-1", "de", "audio.wav", silence())]
        for cause in failures:
            [notice] = await notices(world, note)
            assert cause in notice and "voice-key" not in notice


async def test_openais_current_model_gets_a_list_of_languages_at_a_pasted_address(world):
    async with transcriber([web.json_response({"text": "Hallo"})]) as (settings, forms):
        pasted = f"{settings['base_url']}/audio/transcriptions"
        await world.start(voice=settings | {"model": "gpt-transcribe", "base_url": pasted})
        assert await notices(world, file("voice", silence(), voice=True)) == []
        assert forms[0][:2] == ("gpt-transcribe", "de")


@pytest.mark.extended
async def test_a_local_model_that_does_not_load_is_named(world):
    pytest.importorskip("faster_whisper")
    (world.folder / "whisper").mkdir()
    (world.folder / "whisper" / "model.bin").write_text("not a model")
    await world.start(voice={"provider": "local", "model": "whisper"})
    [notice] = await notices(world, file("note.wav", silence()))
    assert f"{world.folder / 'whisper'} could not be loaded" in notice


async def test_a_local_model_is_downloaded_through_the_proxy_of_all_models(tmp_path, monkeypatch):
    start = asyncio.create_subprocess_exec

    async def environment(*_, **options):
        return await start("env", **options)

    monkeypatch.setattr(child_process.asyncio, "create_subprocess_exec", environment)
    monkeypatch.setenv("ALL_PROXY", "socks5://proxy.test:1080")
    monkeypatch.setenv("SLACK_BOT_TOKEN", "secret")
    seen = await local.transcribe(b"", model="base", folder=tmp_path, language=None, timeout=30)
    assert "ALL_PROXY=socks5://proxy.test:1080" in seen and "SLACK_BOT_TOKEN" not in seen


@pytest.mark.parametrize(
    ("voice", "advice"),
    [
        ({"provider": "local"}, "sayso[voice]"),
        ({"provider": "local", "api_key": "k"}, "neither base_url nor api_key"),
        ({"model": "whisper-1"}, "give api_key"),
        ({"api_key": "k", "language": "German"}, "a code such as"),
    ],
)
async def test_unclear_voice_settings_stop_the_start(world, monkeypatch, voice, advice):
    monkeypatch.setitem(sys.modules, "faster_whisper", None)
    world.configure(voice=voice)
    with pytest.raises(config.SettingsError) as error:
        config.load(world.config, {})
    assert advice in str(error.value) and "voice" in str(error.value)
