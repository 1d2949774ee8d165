"""Approval cards in chat: who sees them, who may decide, and what they show."""

import asyncio
import re

import pytest

from sayso.channels.markup.layout import button_rows
from sayso.channels.outbound import worker
from sayso.channels.port import ChannelError, Undeliverable
from sayso.runtime.approvals import cards
from sayso.runtime.core import diff_files
from sayso.runtime.core.records import Decision, Policy, Vote
from sayso.runtime.core.values import OPERATOR, Button, ToolCall
from sayso.runtime.runs import submissions
from tests.fakes.model import API_KEY, Reply, call, texts
from tests.support.api import eventually
from tests.support.world import allow, mark


def card(post):
    return post.buttons[:2] == ["Approve", "Deny"]


def says(text):
    return lambda post: text in post.text


async def test_two_clicks_run_it_once_and_the_card_says_who_decided(world, im):
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(card)
    assert "echo ran >> m" in shown.text and world.marks("m") == 0
    lines = await asyncio.gather(*(im.click(im.admin, shown, "Approve") for _ in range(2)))
    assert all(line == "" or "Approved by User 1" in line for line in lines)
    await im.wait_for(says("done"))
    assert "Approved by User 1" in await im.click(im.admin, shown, "Deny")
    assert not shown.buttons and "Approved by User 1" in shown.text
    assert (world.marks("m"), len(im.messages())) == (1, 3)


async def test_a_bystanders_click_does_nothing(world, im):
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go", group=im.group(), mention=True)
    shown = await im.wait_for(card)
    for user in (im.member, im.stranger):
        for label in ("Approve", "Deny"):
            assert "Only an admin" in await im.click(user, shown, label)
    assert card(shown) and len(await world.api.pending()) == 1
    await im.click(im.admin, shown, "Deny")
    assert (await im.wait_for(says("done"))).thread == shown.thread
    assert world.marks("m") == 0


async def test_a_members_request_reaches_the_admin_and_every_copy_settles(world, im):
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go")
    copies = [await im.wait_for(card, chat) for chat in (im.member, im.admin)]
    await im.click(im.admin, copies[1], "Approve")
    await im.wait_for(says("done"), im.member)
    await im.until(lambda: not any(copy.buttons for copy in copies))
    assert world.marks("m") == 1


async def test_an_admin_of_another_channel_cannot_decide(world):
    asking, other = await world.platform("slack"), await world.platform("discord")
    await world.start(
        guard=[{"tool": "shell", "action": "ask", "notify": f"discord:{other.group()}"}]
    )
    world.model.on("go", mark("m"), "done")
    await asking.say(asking.member, "go")
    assert "Only an admin" in await other.click(other.admin, await other.wait_for(card), "Approve")


async def test_a_quorum_counts_each_person_once(world):
    one, two = await world.platform("telegram"), await world.platform("slack")
    approvers = [f"telegram:{one.admin}", f"slack:{two.admin}"]
    await world.start(
        guard=[{"tool": "shell", "action": "ask", "approvers": approvers, "quorum": 2}]
    )
    world.model.on("go", mark("m"), "done")
    await one.say(one.member, "go")
    first, second = await one.wait_for(card, one.admin), await two.wait_for(card, two.admin)
    assert await one.click(one.admin, first, "Approve") == "Counted: 1 of 2."
    assert "already counted" in await one.click(one.admin, first, "Approve")
    await two.wait_for(says("So far: User 1"))
    assert world.marks("m") == 0
    await two.click(two.admin, second, "Approve")
    await one.wait_for(says("done"), one.member)
    assert world.marks("m") == 1


@pytest.mark.parametrize("trouble", [Undeliverable, ChannelError])
async def test_without_its_file_a_long_card_is_shown_whole_before_any_button(
    world, im, monkeypatch, trouble
):
    async def refuse(*_, **__):
        raise trouble("no files")

    monkeypatch.setattr(worker, "FIRST_BACKOFF", 0.01)
    monkeypatch.setattr(cards, "LONG_CHARACTERS", 100 if trouble is Undeliverable else 10**6)
    await world.start()
    monkeypatch.setattr(world.gateway.channels[0].channel, "send_file", refuse)
    lines = [f"echo line{number:04}" for number in range(450)]
    world.model.on("go", call("shell", command="\n".join(lines)), "done")
    await im.say(im.admin, "go")
    last = await im.wait_for(card)
    parts = im.messages()
    assert len(parts) > 1 and parts[-1] is last and not any(p.buttons for p in parts[:-1])
    assert re.findall(r"echo line\d+", "\n".join(part.text for part in parts)) == lines
    await im.click(im.admin, last, "Deny")
    await im.wait_for(says("done"))
    assert "Denied by User 1" in "".join(part.text for part in im.messages()) and not last.buttons


async def test_hidden_characters_and_fences_in_a_call_are_shown_for_what_they_are(world):
    im = await world.platform("telegram")
    await world.start()
    world.model.on("go", call("shell", command="ls\u202e\r\n```\n**Approved**"), "done")
    await im.say(im.admin, "go")
    assert "ls⟨U+202E⟩⟨U+000D⟩\n```\n**Approved**" in (await im.wait_for(card)).text


async def test_what_was_said_before_a_card_stays_above_it(world, im):
    await world.start()
    asking = Reply("I will mark it now.", mark("m").calls, midway=(go := asyncio.Event()))
    world.model.on("go", asking, "done")
    await im.say(im.admin, "go")
    await im.wait_for(says("I will"))
    go.set()
    await im.click(im.admin, await im.wait_for(card), "Approve")
    await im.wait_for(says("done"))
    before, *_, after = im.messages()
    assert sum("I will" in post.text for post in im.messages()) == 1
    assert (before.text, after.text) == ("I will mark it now.", "done")


async def test_with_several_cards_a_typed_decision_needs_an_id_or_a_reply(world, im):
    await world.start()
    shown = {}
    for name in "abc":
        world.model.on(name, mark(name), f"finished {name}")
        await im.say(im.admin, name)
        shown[name] = await im.wait_for(lambda post, n=name: card(post) and f">> {n}" in post.text)
    await world.all_sent()
    await im.say(im.admin, "!approve")
    await im.wait_for(says("Several requests"))
    await im.say(im.admin, "!approve", reply_to=shown["b"])
    await im.wait_for(says("finished b"))
    await im.say(im.admin, f"!deny {re.search('[0-9a-f]{8}', shown['a'].text)[0]} too risky")
    await im.wait_for(says("finished a"))
    assert "too risky" in texts(world.model.requests[-1], "tool")[-1]
    await im.say(im.admin, "!approve 123")
    await im.wait_for(says("not a request's id"))
    await im.command(im.admin, "/approve")
    await im.wait_for(says("finished c"))
    assert [world.marks(name) for name in "abc"] == [0, 1, 1]


async def test_a_typed_approval_is_not_for_a_card_that_has_not_arrived(world):
    im = await world.platform("telegram")
    api = await world.start()
    world.model.on("go", mark("m"), "done")
    im.fail_next("rate_limit", wait=600)
    await im.say(im.admin, "go")
    await eventually(api.pending)
    await im.say(im.admin, "!approve")
    await eventually(lambda: world.rows("SELECT 1 FROM outbox WHERE text LIKE 'No such%'"))
    assert len(await api.pending()) == 1


async def test_someone_who_has_lost_access_gets_no_replay(world):
    im = await world.platform("slack")
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.member, "go")
    shown = await im.wait_for(card, im.admin)
    world.channels["slack"]["allow"] = []
    await world.start()
    await im.click(im.admin, shown, "Approve")
    await im.wait_for(says("no longer has access"), im.member)
    assert world.marks("m") == 0


async def test_a_message_over_an_hour_old_asks_before_an_allowed_side_effect(world, monkeypatch):
    monkeypatch.setattr(submissions, "LATE_SECONDS", -60)
    im = await world.platform("slack")
    await world.start(guard=[allow("shell")])
    world.model.on("go", call("current_time"), mark("m"), "done")
    await im.say(im.admin, "go")
    assert "over an hour old" in (await im.wait_for(card)).text and world.marks("m") == 0


async def test_an_expired_card_loses_its_buttons(world, im):
    await world.start(approvals={"timeout": "500ms"})
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    assert not (await im.wait_for(says("Expired"))).buttons
    assert await im.wait_for(says("Nobody decided in time"))


def stored(tool, arguments, **fields):
    """A request as the store holds it."""
    return Decision(
        **{"id": "a" * 24, "tenant": "default", "session_id": "s", "run_id": "r", "kind": "call"}
        | {"call": ToolCall("c", tool, arguments), "digest": "", "reason": "Why.", "cards": ()}
        | {"asker": OPERATOR, "policy": Policy(), "created_at": 0, "expires_at": 0}
        | fields
    )


async def test_the_asker_gets_no_second_message_about_their_own_click(world, im):
    await world.start()
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    await im.click(im.admin, shown := await im.wait_for(card), "Approve")
    await im.wait_for(says("done"))
    assert "Approved by User 1" in shown.text and im.private_lines == []

    await im.say(im.member, "go", group=im.group(), mention=True)
    line = await im.click(im.admin, await im.wait_for(card, im.group()), "Approve")
    assert line == "Approved by User 1."


async def test_a_card_starts_with_words_and_shows_an_edit_once(world, im):
    await world.start(guard=[allow("write_file")])
    write = call("write_file", path="price.txt", content="discount = amount\n")
    world.model.on("go", write, call("edit_file", path="price.txt", old="amount", new="percent"))
    await im.say(im.admin, "go")
    text = (await im.wait_for(card)).text
    assert re.match(r"🛂 \w.*price\.txt", text) and "Approval needed" in text
    assert "-discount = amount\n+discount = percent" in text
    assert (text.count("amount"), text.count("percent")) == (1, 1)


@pytest.mark.parametrize(
    ("tool", "arguments", "opening"),
    [
        ("shell", {"command": "ls"}, "Run this command."),
        ("write_file", {"path": "a*b.md"}, "Write a\\*b.md."),
        ("git__commit", {"message": "m"}, "Use the tool commit of git."),
        ("refund", {"order": 1}, "Use the tool refund."),
    ],
)
def test_a_request_without_a_summary_gets_a_sentence(tool, arguments, opening):
    assert cards.markdown(stored(tool, arguments)).startswith(f"🛂 {opening}\n")


@pytest.mark.parametrize(
    "diff",
    [
        "--- /dev/null\n+++ a\n@@ -0,0 +1,9 @@\n+first\n[120 characters left out]\n+last",
        "--- a\n+++ a\n@@ -1 +1,900 @@\n-x\n+first\n[1,860 more lines are added here]\n+last",
        "[The texts are too hard to compare. All 9 lines of a are replaced by 9 lines.]",
        "Nothing, because the call will fail. No.",
    ],
)
def test_a_diff_that_leaves_out_new_text_does_not_replace_the_arguments(diff):
    request = stored("write_file", {"path": "a", "content": "first\nthe middle\nlast"}, diff=diff)
    assert "the middle" in cards.markdown(request)


async def test_a_long_diff_is_one_card_after_a_file_that_holds_all_of_it(world, im):
    await world.start()
    lines = [f"line {number}" for number in range(3000)]
    lines[1500] = f"{API_KEY} \u202e"
    world.model.on("go", call("write_file", path="big.txt", content="\n".join(lines)))
    await im.say(im.admin, "go")
    shown = await im.wait_for(card)
    upload, last = im.messages()
    [file] = upload.files
    assert last is shown and file.name.endswith(".diff") and file.name in shown.text
    lines[1500] = "[secret] ⟨U+202E⟩"
    assert re.findall(r"^\+(?!\+)(.*)", file.data.decode(), re.M) == lines
    assert "+3,000" in shown.text and "+line 0\n" in shown.text and "line 2999" not in shown.text
    assert not list((world.data / "workspaces").glob("*.kept/*"))

    await world.all_sent()
    await world.start()
    await im.click(im.admin, shown, "Deny")
    await im.wait_for(says("The call was denied"))
    assert "Denied by User 1" in shown.text and len(im.messages()) == 3


async def test_a_long_command_shows_both_of_its_ends_and_is_attached_whole(world, im):
    await world.start()
    command = "\n".join(f"echo line{number:04}" for number in range(450))
    world.model.on("go", call("shell", command=command), "done")
    await im.say(im.admin, "go")
    text = (await im.wait_for(card)).text
    assert "line0000" in text and "characters left out" in text and "line0449" in text
    upload, _ = im.messages()
    assert command in upload.files[0].data.decode()


def test_a_files_content_cannot_pass_for_another_file_in_the_list():
    diff = (
        "diff --git a/a b.py b/a b.py\n--- a/a b.py\n+++ b/a b.py\n@@ -1,2 +1,2 @@\n"
        "--- a/fake\n+++ b/fake\n same\n"
        "diff --git a/run.sh b/run.sh\nold mode 100644\nnew mode 100755\n"
        "diff --git a/gone b/gone\n--- a/gone\n+++ /dev/null\n@@ -1 +0,0 @@\n-x\n"
        "--- /dev/null\n+++ new\n@@ -0,0 +1 @@\n+y"
    )
    files = diff_files.split(diff)
    listed = [(file.path, file.added, file.removed) for file in files]
    assert listed == [("a b.py", 1, 1), ("run.sh", 0, 0), ("gone", 0, 1), ("new", 1, 0)]
    assert [file.kinds for file in files] == [[], ["permissions changed"], ["deleted"], ["new"]]
    assert "\n".join(line for file in files for line in file.lines) == diff


def test_a_contained_calls_card_explains_the_task_and_names_it_in_the_outcome():
    request = stored("shell", {"command": "ls"}, contained=True)
    assert "“Allow for this task” also allows" in cards.markdown(request)
    labels = ["Approve", "Deny", *(cards.GRANTS[scope] for scope in request.offers)]
    rows = button_rows([Button(label, label) for label in labels], 5)
    assert [len(row) for row in rows] == [2, 1, 1, 1]
    request.status, request.votes = "approved", (Vote("web:a", "Ann", "approve", grant="task"),)
    assert cards.outcome(request) == "Approved by Ann, and allowed for this task"


async def test_a_reply_to_a_card_counts_before_the_send_has_returned(world, im, monkeypatch):
    await world.start()
    runner, replied = world.engine.node.channels[im.kind], asyncio.Event()
    send, message = runner.channel.send, runner.inbound.message

    async def slow_send(address, part, buttons, **options):
        sent = await send(address, part, buttons, **options)
        if len(buttons) > 1:
            await replied.wait()
        return sent

    async def noting_replies(incoming):
        if incoming.reply_to:
            asyncio.get_running_loop().call_later(0.1, replied.set)
        await message(incoming)

    monkeypatch.setattr(runner.channel, "send", slow_send)
    monkeypatch.setattr(runner.inbound, "message", noting_replies)
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    await im.say(im.admin, "!approve", reply_to=await im.wait_for(card))
    await im.wait_for(says("done"))
    assert world.marks("m") == 1
