"""Editing a request's call in a chat: by form, by reply, and with `/edit`."""

import asyncio

import pytest

from sayso.channels.inbound import typed_edits
from sayso.channels.slack import connection
from sayso.runtime.approvals import edit_fields
from sayso.runtime.core.errors import Invalid
from sayso.runtime.execution import call_edits
from tests.fakes.model import call
from tests.support.team import ask, card, says
from tests.support.world import mark

NEW = "echo ran >> new"
with_forms = pytest.mark.parametrize("im", ["slack", "discord"], indirect=True)


async def shown_card(world, im, reply=None, **settings):
    await world.start(**settings)
    world.model.on("go", reply or mark("old"), "done")
    await im.say(im.admin, "go")
    return await im.wait_for(card)


async def open_form(im, shown):
    assert await im.click(im.admin, shown, "Edit") == ""
    return im.forms[im.admin]


async def approve_edited(world, im, user=None):
    edited = await im.wait_for(lambda post: card(post) and "Edited by User" in post.text)
    await im.click(user or im.admin, edited, "Approve")
    await im.wait_for(says("done"))
    assert (world.marks("old"), world.marks("new")) == (0, 1)


async def arguments(world):
    [request] = await world.api.pending()
    return request["arguments"]


@with_forms
async def test_a_form_edits_the_call_even_after_a_restart(world, im):
    shown = await shown_card(world, im)
    assert "Only an admin" in await im.click(im.member, shown, "Edit")
    form = await open_form(im, shown)
    assert (form.texts["command"], form.texts["timeout"]) == ("echo ran >> old", "")
    await world.start()
    assert "timeout" in await im.submit(form, command=NEW, timeout="soon")
    await im.submit(form, command=NEW, timeout="30")
    assert await arguments(world) == {"command": NEW, "timeout": 30}
    await im.until(lambda: not shown.buttons and "replaced by request" in shown.text)
    for label in ("Approve", "Edit"):
        assert "Already settled" in await im.click(im.admin, shown, label)
    assert "Already settled" in await im.submit(form, command="pwd")
    await approve_edited(world, im)


@with_forms
async def test_a_form_never_cuts_a_value(world, im):
    content = "line\n" * 1000
    shown = await shown_card(world, im, call("write_file", path="a.txt", content=content))
    form = await open_form(im, shown)
    assert "content" in form.note and "content" not in form.texts
    assert "cut off" in await im.submit(form, path="x" * 5000)
    await im.submit(form, path="b.txt")
    assert await arguments(world) == {"path": "b.txt", "content": content}


@with_forms
async def test_a_call_that_fits_no_form_is_edited_by_command(world, im):
    shown = await shown_card(world, im, mark("old", " # " + "x" * 4000))
    assert "how to edit" in await im.click(im.admin, shown, "Edit")
    prompt = await im.wait_for(says("send me"))
    [request] = await world.api.pending()
    command = f"!edit {request['approvalId'][:8]}"
    assert command in prompt.text
    await im.say(im.admin, f"{command} `{NEW}`")
    await approve_edited(world, im)


async def test_discord_brings_back_what_was_typed_into_a_refused_form(world):
    im = await world.platform("discord")
    shown = await shown_card(world, im)
    await im.submit(await open_form(im, shown), command=NEW, timeout="soon")
    assert (await open_form(im, shown)).texts["command"] == NEW


async def test_slack_keeps_a_form_open_while_a_slow_edit_is_checked(world, monkeypatch):
    im, go_on, review = await world.platform("slack"), asyncio.Event(), call_edits.review

    async def slow_review(*given):
        await go_on.wait()
        return await review(*given)

    monkeypatch.setattr(connection, "FORM_SECONDS", 0)
    monkeypatch.setattr(call_edits, "review", slow_review)
    form = await open_form(im, await shown_card(world, im))
    assert await im.submit(form, command=NEW, timeout="soon") == "Working…"
    go_on.set()
    await im.until(lambda: "timeout" in im.forms[im.admin].note)
    assert im.forms[im.admin].texts["command"] == NEW
    await im.submit(im.forms[im.admin], timeout="")
    await approve_edited(world, im)


async def test_in_telegram_an_approver_who_may_not_chat_edits_by_reply(world):
    im = await world.platform("telegram")
    approver = im.stranger
    await world.start(guard=[ask(approvers=[f"telegram:{approver}"])])
    world.model.on("go", mark("old"), "done")
    await im.say(im.member, "go", group=im.group(), mention=True)
    await im.click(approver, await im.wait_for(card), "Edit")
    prompt = await im.wait_for(says("reply to this message"))
    assert "echo ran >> old" in prompt.text
    await world.start()
    await im.say(im.member, "pwd", reply_to=prompt)
    await im.wait_for(says("Nothing was edited. Only"))
    await im.say(approver, "timeout: soon", reply_to=prompt)
    await im.wait_for(says("Nothing was edited. That call cannot work"))
    await im.say(approver, "echo \u201cran\u201d >> new", reply_to=prompt, redeliver=True)
    await im.wait_for(says("typographic quotes"))
    assert await arguments(world) == {"command": 'echo "ran" >> new'}
    await im.say(approver, "ls", reply_to=prompt)
    await im.wait_for(says("No such request is open"))
    await approve_edited(world, im, approver)
    assert len(world.rows("SELECT 1 FROM runs")) == 1  # No reply reached the agent.
    assert len([post for post in im.messages() if "Nothing was edited" in post.text]) == 3


async def test_a_change_that_telegram_split_is_refused_and_reaches_no_model(world):
    im = await world.platform("telegram")
    await im.click(im.admin, await shown_card(world, im), "Edit")
    prompt = await im.wait_for(says("reply to this message"))
    for part in ("x" * 4090, "the rest"):
        await im.say(im.admin, part, reply_to=prompt)
    await im.wait_for(says("one text message"))
    await im.until(lambda: not im.unacknowledged)
    assert await arguments(world) == {"command": "echo ran >> old"}
    assert len(world.rows("SELECT 1 FROM runs")) == 1


async def test_the_command_needs_no_id_where_one_card_is_open(world, im):
    await shown_card(world, im)
    await world.all_sent()
    await im.command(im.admin, f"/edit {NEW}")
    await approve_edited(world, im)


SCHEMA = {
    "properties": {"command": {"type": "string"}, "timeout": {}, "hosts": {"type": "array"}},
    "required": ["command"],
}
GIVEN = {"command": "ls", "timeout": 5}


def typed(text):
    fields = edit_fields.fields_of(GIVEN, SCHEMA)
    known = {field.name: field for field in fields}
    texts = typed_edits.read(text, fields)
    plain = {n: typed_edits.straightened(known[n], t) for n, t in texts.items() if n in known}
    return edit_fields.with_texts(GIVEN, fields, texts | plain)


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        ("A=1 make\ntimeout: 3", {"command": "A=1 make\ntimeout: 3"}),
        ("command: a\nb\ntimeout: 3", {"command": "a\nb", "timeout": 3}),
        ("timeout：7", {"timeout": 7}),
        ("```sh\necho `date`\n```", {"command": "echo `date`"}),
        ("`a` && `b`", {"command": "`a` && `b`"}),
        ("git log \u2014grep \u2018a b\u2019", {"command": "git log --grep 'a b'"}),
        ("hosts: [\u201ca.example\u201d]", {"hosts": ["a.example"]}),
        ("{\u201ccommand\u201d: \u201cpwd\u201d}", {"command": "pwd"}),
        ("{ a; b; }", {"command": "{ a; b; }"}),
        ("123", {"command": "123"}),
    ],
)
def test_what_is_typed_becomes_arguments(text, changes):
    assert typed(text) == GIVEN | changes


@pytest.mark.parametrize("text", ["timeout:", '{"timeout": null}'])
def test_an_empty_value_removes_an_optional_argument(text):
    assert typed(text) == {"command": "ls"}


@pytest.mark.parametrize("text", ["command: a\ncommand: b", '{"command": "a", "other": 1}'])
def test_an_unclear_change_is_refused(text):
    with pytest.raises(Invalid):
        typed(text)
