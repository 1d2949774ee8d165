"""The chat page's routes and its Markdown, without a browser."""

import asyncio
import json

import pytest

from sayso.web.auth import PAGE_HEADER
from sayso.web.page.markdown import MAX_CHARACTERS, blocks
from tests.fakes.model import Reply


async def visit(world, path, method="GET", headers=None):
    options = {"token": None, "headers": headers, "allow_redirects": False}
    async with world.api.request(method, path, **options) as response:
        return response, await response.text()


def link(world):
    return world.said[-1].strip().removeprefix(world.api.url)


async def sign_in(world):
    response, _ = await visit(world, link(world))
    return {"Cookie": response.headers["Set-Cookie"].partition(";")[0]}


async def updates(response):
    async for line in response.content:
        if line.startswith(b"data: "):
            yield json.loads(line.removeprefix(b"data: "))


async def test_a_link_signs_in_once_and_a_look_at_it_does_not_count(world):
    await world.start()
    assert "Set-Cookie" not in (await visit(world, link(world), "HEAD"))[0].headers
    response, _ = await visit(world, link(world))
    assert (response.status, response.headers["Location"]) == (303, "/")
    [cookie] = response.cookies.values()
    assert (cookie["httponly"], cookie["samesite"], cookie["secure"]) == (True, "Lax", "")
    for path in (link(world), "/login", "/login?token=%ff", "/"):
        response, html = await visit(world, path)
        assert (response.status, response.content_type) == (401, "text/html")
        assert "sayso login" in html


async def test_behind_https_the_cookie_is_secure(world):
    await world.start()
    response, _ = await visit(world, link(world), headers={"X-Forwarded-Proto": "https"})
    assert [cookie["secure"] for cookie in response.cookies.values()] == [True]


async def test_signing_out_ends_the_cookie_and_its_open_feed(world):
    api = await world.start()
    cookie = await sign_in(world)
    assert (await visit(world, "/logout", "POST", cookie))[0].status == 403
    async with api.request("GET", "/page/feed", token=None, headers=cookie) as feed:
        assert (await anext(updates(feed)))["order"] == []
        await visit(world, "/logout", "POST", cookie | {PAGE_HEADER: "1"})
        await feed.content.read()
    for path in ("/", "/page/feed", "/page/turns-before/x"):
        assert (await visit(world, path, headers=cookie))[0].status == 401


async def test_an_unknown_conversation_is_not_found(world):
    await world.start()
    cookie = await sign_in(world)
    for path in ("/?session=x", "/page/feed?session=x", "/page/turns-before/x"):
        assert (await visit(world, path, headers=cookie))[0].status == 404


async def test_a_finished_paragraph_is_sent_once(world):
    api, midway = await world.start(), asyncio.Event()
    world.model.on("go", Reply("first\n\nsecond\n\nthird\n\nfourth", midway=midway))
    run, sent = await api.submit("go"), ""
    async with api.request("GET", f"/page/feed?session={run['sessionId']}") as feed:
        async for update in updates(feed):
            sent += json.dumps(update)
            if "second" in sent:
                midway.set()
            if "COMPLETED" in sent:
                break
    sent = sent.replace(r"first\n\nsecond\n\nthird\n\nfourth", "", 1)  # For the Copy button.
    assert [sent.count(word) for word in ("first", "second", "third", "fourth")] == [1, 1, 1, 1]


@pytest.mark.parametrize(
    "url", ["javascript:alert(1)", "JaVa&#115;cript:x", "data:text/html,x", "/logout", "//host/x"]
)
def test_only_web_and_mail_addresses_become_links(url):
    [html] = blocks(f"[a]({url}) ![b]({url}) <{url}>")
    assert "<a" not in html
    assert "<img" not in html


def test_a_bare_address_is_a_link_but_not_inside_another():
    [html] = blocks('See https://a.test/?x=1&y="2, or [https://b.test](https://c.test).')
    assert html.count("<a ") == 2
    assert '<a href="https://a.test/?x=1&amp;y=" target="_blank" rel="noopener noreferrer">' in html


@pytest.mark.parametrize(
    "start",
    ["[" * 100_000, "> " * 30, "- a\n" * 50_000, "a" * MAX_CHARACTERS],
    ids=["brackets", "depth", "items", "length"],
)
def test_markdown_that_costs_too_much_is_shown_whole_as_text(start):
    [html] = blocks(start + "<end>")
    assert html.startswith('<p class="verbatim">')
    assert html.endswith("&lt;end&gt;</p>")
