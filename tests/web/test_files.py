"""Files over HTTP: those that come with a message, and those that the agent sends."""

import base64
import io

import aiohttp

from tests.fakes.model import call, texts
from tests.support.api import at
from tests.support.world import allow, mark


def record(name, data, **more):
    return {"name": name, "data": base64.encodebytes(data).decode()} | more


def form(files, **fields):
    data = aiohttp.FormData(fields, quote_fields=False, default_to_multipart=True)
    for name, content in files.items():
        data.add_field("attachments", io.BytesIO(content), filename=name)
    return data


def told(world):
    return texts(world.model.requests[-1], "user")[-1]


async def fetched(api, path, **options):
    async with api.request("GET", path, **options) as response:
        return response, await response.read()


async def test_attachments_come_as_base64_or_as_a_form_and_a_retry_keeps_them(world):
    api = await world.start()
    run = await api.chat("read", attachments=[record("a.txt", b"first file " * 20)])
    assert "first file" in told(world)
    binary = bytes(range(256)) + b"\r\n--\r\n"
    files = {"größe.txt": b"second file", "raw.bin": binary}
    fields = {"content": "one\r\ntwo", "webSearch": "false", "clientMessageId": "m"}
    second, again = [
        await api.data("POST", at(run, "chat"), data=form(files, **fields)) for _ in "12"
    ]
    assert again["runId"] == second["runId"]
    assert (said := told(world)).startswith("one\ntwo")
    assert "second file" in said
    assert [path.read_bytes() for path in world.data.rglob("raw.bin")] == [binary]
    assert (await fetched(api, f"/api/v1/runs/{second['runId']}/attachments/1"))[1] == binary

    retry = await api.data("POST", at(run, "chat"), {"replacesTurnId": second["turnId"]})
    assert told(world).startswith("one\ntwo")
    assert told(world).count("second file") == 1
    await api.chat("without", run, replacesTurnId=retry["turnId"], attachments=[])
    assert told(world) == "without"

    await api.data("DELETE", "/api/v1/people/web:admin")
    assert list((world.data / "workspaces").iterdir()) == []


async def test_a_caller_cannot_name_bytes_on_the_server(world):
    api = await world.start()
    (world.folder / "private.txt").write_text("not theirs")
    named = {"name": "a.txt", "key": "../../private.txt", "ref": "../../private.txt"}
    run = await api.chat("read", attachments=[named])
    assert run["status"] == "COMPLETED"
    assert "not theirs" not in told(world)
    assert await api.code("GET", f"/api/v1/runs/{run['runId']}/attachments/0") == 404


async def test_a_file_too_large_lets_its_message_through_and_bad_bodies_are_explained(world):
    api = await world.start(files={"max_megabytes": 1})
    attachments = [record("big.txt", b"x" * (2**20 + 1)), record("fits.txt", b"y" * 2**20)]
    body = {"content": "look", "attachments": attachments}
    frames = await api.frames(at("new", "chat?stream=true"), body)
    [notice] = [frame.data["text"] for frame in frames if frame.type == "notice"]
    assert "big.txt" in notice
    assert frames[-1].type == "complete"
    assert [path.stat().st_size for path in world.data.glob("*/*.kept/*")] == [2**20]

    broken = {"Content-Type": "multipart/form-data; boundary=x"}
    for words, options in {
        "not base64": {"body": {"attachments": [{"name": "a", "data": "plain text!"}]}},
        "at most 20": {"data": form({f"{n}.txt": b"" for n in range(21)})},
        "over 100 parts": {"data": form({f"{n}.txt": b"" for n in range(101)})},
        "contnet": {"data": form({"a.txt": b""}, contnet="typo")},
        "cannot be read": {"data": b"--x\r\ncut short", "headers": broken},
        "over 4 MiB": {"data": form({"huge.bin": b"x" * 4 * 2**20})},
    }.items():
        refusal = await api.ask("POST", at("new", "chat"), **options)
        assert refusal["code"] == (413 if "MiB" in words else 400)
        assert words in refusal["msg"]


async def test_a_sent_file_is_a_download_and_never_a_page(world):
    api, name, html = await world.start(guard=[allow("write_file")]), 'ré "1".html', "<script>"
    write, send = call("write_file", path=name, content=html), call("send_file", path=name)
    world.model.on("go", write, send, call("write_file", path=name, content="later"), "done")
    [file] = (await api.chat("go"))["files"]
    response, data = await fetched(api, file["url"])
    assert data == html.encode()
    assert response.content_type == "application/octet-stream"
    assert (response.content_disposition.type, response.content_disposition.filename) == (
        "attachment",
        file["name"],
    )
    assert "sandbox" in response.headers["Content-Security-Policy"]
    assert response.headers["X-Content-Type-Options"] == "nosniff"
    assert await api.code("GET", file["url"], token=None) == 401
    assert await api.code("GET", file["url"] + "1") == 404
    for path in world.data.glob("*/*.kept/*"):
        path.unlink()
    assert "no longer kept" in (await api.ask("GET", file["url"]))["msg"]


async def test_files_are_for_those_who_see_the_session(world):
    api = await world.start()

    async def token(user, role, **more):
        made = await api.data("POST", "/api/v1/tokens", {"user": user, "role": role} | more)
        return made["token"]

    owner = await token("ada", "member")
    replies = iter([call("send_file", path="attachments/a.txt"), mark("m")])
    world.model.intercept = lambda request: next(replies)
    body = {"attachments": [record("a.txt", b"hers")]}
    run = await api.data("POST", at("new", "chat"), body, token=owner)
    approver = await token("bo", "approver")
    assert await api.code("GET", f"/api/v1/runs/{run['runId']}", token=approver) == 200
    others = [approver, await token("cy", "member"), await token("ada", "admin", tenant="acme")]
    for path in (run["files"][0]["url"], f"/api/v1/runs/{run['runId']}/attachments/0"):
        assert (await fetched(api, path, token=owner))[1] == b"hers"
        assert [await api.code("GET", path, token=other) for other in others] == [404] * 3
