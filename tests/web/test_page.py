"""The chat page, in a real browser."""

import asyncio
import contextlib
import re
from pathlib import Path

from aiohttp import web
from PIL import Image
from playwright.async_api import expect

from sayso.runtime.queries.turns import PAGE
from tests.fakes.model import Reply, call, texts
from tests.support.api import eventually
from tests.support.browser import answers, button, enter, say
from tests.support.world import allow, mark


async def test_an_answer_streams_as_markdown_and_outlives_a_reload(world, page):
    midway = asyncio.Event()
    world.model.on("hi", Reply("**one** two\n\nthree `four`", midway=midway))
    await enter(world, page)
    await expect(page.locator("#model")).to_contain_text("fake")
    await say(page, "hi")
    await expect(page.locator(".prose strong")).to_have_text("one")
    await page.reload()
    await expect(answers(page)).to_have_text(["one two"])
    midway.set()
    await expect(answers(page)).to_have_text(["one two", "three four"])
    await expect(page.locator("#announcer")).to_have_text("one two three four")
    await page.get_by_role("link", name="New chat").click()
    await expect(page.locator("#welcome")).to_be_visible()
    await page.get_by_role("link", name="hi", exact=True).click()
    await expect(answers(page)).to_have_text(["one two", "three four"])


async def test_a_card_shows_the_whole_call_and_only_its_button_approves(world, page):
    asking = Reply("Let me see.", mark("m", " # \u202e<b>").calls)
    world.model.on("go", asking, "done")
    await enter(world, page)
    await say(page, "go")
    card = page.get_by_role("group", name="Approval needed")
    await expect(card.locator("pre")).to_have_text("echo ran >> m # ⟨U+202E⟩<b>")
    await expect(page.get_by_role("textbox", name="Message")).to_be_focused()
    await page.keyboard.press("Enter")
    await card.get_by_role("textbox").press("Enter")
    await page.reload()
    await expect(card).to_be_visible()
    assert (len(await world.api.pending()), world.marks("m")) == (1, 0)
    await button(page, "Approve").press("Enter")
    await expect(answers(page)).to_have_text(["Let me see.", "done"])
    await expect(page.locator(".settled summary")).to_have_text("Approved by admin")
    await expect(page.locator(".settled summary")).to_be_focused()
    assert world.marks("m") == 1


async def test_a_denial_carries_its_reason(world, page):
    world.model.on("go", mark("m"), "as you wish")
    await enter(world, page)
    await say(page, "go")
    await page.get_by_label("Reason").fill("not today")
    await button(page, "Deny").click()
    await expect(answers(page)).to_have_text(["as you wish"])
    await expect(page.locator(".verdict")).to_have_text("Denied by admin: not today")
    assert "not today" in texts(world.model.requests[-1], "tool")[0]
    assert world.marks("m") == 0


async def test_a_call_shows_as_it_runs_and_stays_open_when_it_ends(world, page):
    command = f"until [ -e {world.folder}/gate ]; do sleep 0.05; done; echo $((6 * 7))"
    world.model.on("go", call("shell", command=command), "done")
    await enter(world, page, guard=[allow("shell", command=command)])
    await say(page, "go")
    await expect(page.locator(".tool .badge")).to_have_text("Running")
    await expect(page.locator(".tool dl")).to_be_hidden()
    await page.locator(".tool summary").click()
    (world.folder / "gate").touch()
    await expect(page.locator(".result")).to_contain_text("42")
    await expect(page.locator(".result")).to_be_visible()


async def test_stop_keeps_what_was_written_and_the_queue_goes_on(world, page):
    world.model.on("first", Reply("half whole", midway=asyncio.Event()))
    await enter(world, page)
    await say(page, "first")
    await expect(answers(page)).to_have_text(["half"])
    await say(page, "second", press="Queue")
    await expect(page.locator(".state").last).to_contain_text("Queued")
    await button(page, "Stop").click()
    await expect(answers(page)).to_have_text(["half", "echo: second"])
    await expect(page.locator(".why")).to_have_text("Stopped by admin.")
    await expect(page.get_by_role("textbox", name="Message")).to_be_focused()


async def test_a_turn_is_paused_resumed_and_steered(world, page):
    first, second = asyncio.Event(), asyncio.Event()
    world.model.on("one", Reply("half whole", midway=first))
    world.model.on("two", Reply("long story", midway=second))
    await enter(world, page)
    await say(page, "one")
    await expect(answers(page)).to_have_text(["half"])
    await button(page, "Pause").click()
    await expect(page.locator(".state")).to_contain_text("Pausing")
    first.set()
    await expect(page.locator(".state")).to_contain_text("Paused")
    await expect(answers(page)).to_have_text(["half whole"])
    await button(page, "Resume").click()
    await expect(button(page, "Retry")).to_be_visible()
    await say(page, "two")
    await expect(answers(page).last).to_have_text("long")
    await say(page, "shorter", press="Steer")
    await expect(page.get_by_text("not read yet")).to_be_visible()
    second.set()
    said = ["one", "half whole", "two", "long story", "shorter", "echo: shorter"]
    await expect(page.locator(".bubble, .prose")).to_have_text(said)


async def test_retry_and_edit_start_a_new_branch(world, page):
    world.model.on("two", Reply("no such model", status=400))
    await enter(world, page)
    await say(page, "one")
    await say(page, "two")
    await expect(page.locator(".failed .why")).to_contain_text("no such model")
    world.model.on("two", "better")
    await button(page, "Retry").click()
    said = page.locator(".bubble, .prose")
    await expect(said).to_have_text(["one", "echo: one", "two", "better"])
    await say(page, "three")
    await expect(answers(page).last).to_have_text("echo: three")
    await button(page, "Edit").nth(1).click()
    await expect(page.get_by_role("textbox", name="Message")).to_have_value("two")
    await say(page, "deux")
    await expect(said).to_have_text(["one", "echo: one", "deux", "echo: deux"])
    await page.reload()
    await expect(said).to_have_text(["one", "echo: one", "deux", "echo: deux"])
    assert texts(world.model.requests[-1], "user") == ["one", "deux"]


async def test_a_long_history_is_paged(world, page):
    await enter(world, page)
    run = await world.api.chat("0")
    for number in range(1, PAGE + 3):
        await world.api.chat(str(number), run)
    await page.goto(f"{world.api.url}/?session={run['sessionId']}")
    await expect(page.locator(".turn")).to_have_count(PAGE)
    await expect(answers(page).last).to_be_in_viewport()
    await button(page, "Show earlier messages").click()
    await say(page, str(PAGE + 3))
    await expect(answers(page)).to_have_text([f"echo: {n}" for n in range(PAGE + 4)])
    await expect(button(page, "Show earlier messages")).to_be_hidden()


async def test_a_request_from_a_chat_platform_is_decided_here(world, page):
    telegram = await world.platform("telegram")
    world.model.on("go", mark("m"), "done")
    await enter(world, page)
    await telegram.say(telegram.member, "go")
    await page.get_by_role("link", name="Approvals 1").click()
    await page.wait_for_load_state()
    await button(page, "Approve").click()
    await expect(page.locator("#decided .verdict")).to_have_text("Approved by admin")
    await page.get_by_role("link", name="Open the conversation").click()
    await expect(answers(page)).to_have_text(["done"])
    await expect(page.locator("#composer")).to_be_hidden()
    assert world.marks("m") == 1


async def test_after_a_kill_the_page_catches_up_and_asks_whether_the_call_ran(world, page):
    world.model.on("go", mark("m", "; sleep 60"), "done")
    await world.spawn(variables={"SAYSO_PRINT_LOGIN": "1"})
    link = await eventually(lambda: re.search(r"(http\S+/login\S+)\n", world.process.output))
    await page.goto(link[1])
    await say(page, "go")
    await button(page, "Approve").click()
    await eventually(lambda: world.marks("m"))
    await world.stop()
    await expect(page.locator("#offline")).to_be_visible()
    await world.start()
    card = page.get_by_role("group", name="Did this run?")
    await expect(card.get_by_role("button")).to_have_text(["Run again", "It ran", "Abandon"])
    await expect(page.locator("#offline")).to_be_hidden()
    await button(page, "It ran").click()
    await expect(answers(page)).to_have_text(["done"])
    assert world.marks("m") == 1


async def test_a_run_whose_agent_has_changed_can_be_abandoned(world, page):
    world.model.on("go", mark("m"))
    await enter(world, page)
    await say(page, "go")
    await expect(button(page, "Approve")).to_be_visible()
    await world.api.data("PUT", "/api/v1/agents/1", {"systemPrompt": "Be another."})
    await button(page, "Approve").click()
    card = page.get_by_role("group", name="Go on with this run?")
    await expect(card.get_by_role("button")).to_have_text(["Continue", "Abandon"])
    await button(page, "Abandon").click()
    await expect(page.locator(".why")).to_have_text("Abandoned by admin.")
    assert world.marks("m") == 0


async def test_a_send_whose_reply_is_lost_keeps_the_text_and_counts_once(world, page):
    async def lose_the_reply(route):
        await route.fetch()
        await route.abort()

    await enter(world, page)
    await page.route("**/chat?*", lose_the_reply, times=1)
    box = page.get_by_role("textbox", name="Message")
    await box.fill("once")
    await box.press("Enter")
    await expect(page.locator("#problem")).to_contain_text("could not be reached")
    await page.reload()
    await expect(box).to_have_value("once")
    await box.press("Enter")
    await expect(answers(page)).to_have_text(["echo: once"])
    assert len(world.model.requests) == 1


async def test_what_a_model_or_a_tool_writes_stays_text(world, page):
    tags = "<script>document.title = 'x'</script> <img src=/healthz onerror=alert(1)>"
    answer = f"{tags} [a](javascript:alert(1))\n\n![b]({world.api.url}/healthz)\n\n|c|\n|-:|\n|d|"
    world.model.on(tags, call("read_file", path=tags), answer)
    await enter(world, page)
    await say(page, tags)
    await expect(answers(page)).to_have_text(
        [f"{tags} [a](javascript:alert(1))", "Image: b", "c d"]
    )
    await expect(page.locator("main :is(script, img), nav li :is(script, img)")).to_have_count(0)
    await expect(page.locator(".prose a")).to_have_count(1)


async def test_it_fits_a_phone(world, page):
    world.model.on("go", call("write_file", path="a" * 200, content="b" * 500))
    await page.set_viewport_size({"width": 360, "height": 640})
    await enter(world, page)
    await say(page, "go")
    await expect(button(page, "Approve")).to_be_in_viewport()
    assert await page.locator("#scroller").evaluate("e => e.scrollWidth") <= 360
    await expect(page.get_by_role("navigation")).to_have_count(0)
    await button(page, "Menu").click()
    await button(page, "Sign out").click()
    await expect(page.get_by_text("sayso login")).to_be_visible()


@contextlib.asynccontextmanager
async def another_site(html):
    """On the same host, so that the browser does send it our cookie: the hardest case."""

    async def index(_):
        return web.Response(text=html, content_type="text/html")

    app = web.Application()
    app.router.add_get("/", index)
    runner = web.AppRunner(app, shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    finally:
        await runner.cleanup()


async def test_another_site_cannot_approve_with_the_cookie(world, page):
    world.model.on("go", mark("m"))
    await enter(world, page)
    assert await page.evaluate("document.cookie") == ""
    run = await world.api.chat("go")
    target = f"{world.api.url}/api/v1/approvals/{run['approvalId']}/approve"
    async with another_site(f'<form method="post" action="{target}"><button>Win</button>') as url:
        await page.goto(url)
        async with page.expect_response(target) as response:
            await button(page, "Win").click()
    assert (await response.value).status == 403
    assert len(await world.api.pending()) == 1


async def test_a_plan_is_one_checklist_and_its_card_shows_the_calls(world, page):
    await enter(world, page)
    await world.api.data("PUT", "/api/v1/agents/1", {"approvePlan": True})
    steps = ["Look at the <b>notes</b>", "Record that they were checked", "Report back"]
    foreseen = [{"tool": tool, "arguments": arguments} for tool, arguments in mark("m").calls]
    go = asyncio.Event()
    replies = iter(
        [
            call("create_plan", steps=steps, calls=foreseen),
            Reply("There are two notes."),
            mark("m"),
            Reply("Recorded.", before=go),
            *[Reply("All is in order.")] * 2,
        ]
    )
    world.model.intercept = lambda request: next(replies)
    await say(page, "/plan check the notes")
    await expect(page.get_by_role("group", name="Approve this plan?")).to_contain_text("echo ran")
    await button(page, "Approve").click()
    plan = page.get_by_role("group", name="Plan", exact=True)
    await expect(plan.locator("li.running")).to_contain_text(steps[1])
    await expect(plan.locator("li.completed")).to_contain_text(steps[0])
    go.set()
    await expect(answers(page)).to_have_text("All is in order.")
    await expect(plan.locator("li.completed")).to_have_count(3)
    assert world.marks("m") == 1


HAND_OVER = """(box, [type, name]) => {
  const data = new DataTransfer();
  data.items.add(new File([`by ${type}`], name));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  box.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
}"""


async def test_files_are_picked_pasted_and_dropped_and_come_back(world, page):
    Image.new("RGB", (40, 30), "teal").save(picture := world.folder / "chart.png")
    (large := world.folder / "large.txt").write_bytes(b"x" * (2**20 + 1))
    await enter(world, page, files={"max_megabytes": 1})
    async with page.expect_file_chooser() as chooser:
        await button(page, "Attach files").click()
    await (await chooser.value).set_files([picture, large])
    await expect(page.locator("#problem")).to_contain_text("large.txt was not attached")
    box = page.get_by_role("textbox", name="Message")
    for handing in (["paste", "<b>.txt"], ["drop", "c.txt"], ["drop", "unwanted.txt"]):
        await box.evaluate(HAND_OVER, handing)
    await button(page, "Remove unwanted.txt").click()
    await box.press("Enter")  # Files need no words.
    await expect(page.locator(".message bdi")).to_have_text(["chart.png", "<b>.txt", "c.txt"])
    await expect(page.locator("#attached")).to_be_hidden()
    await button(page, "Retry").click()
    await eventually(lambda: len(world.model.requests) == 2)
    assert all(words in str(world.model.requests[1]) for words in ("by paste", "by drop"))

    [kept] = (world.data / "workspaces").rglob("chart.png")
    path = str(Path(*kept.relative_to(world.data).parts[2:]))
    world.model.on("back", call("send_file", path=path), "here")
    await say(page, "back")
    sent = page.locator(".turn > .files")
    await expect(sent.locator("img")).to_have_js_property("naturalWidth", 40)
    async with page.expect_download() as download:
        await sent.get_by_role("link").click()
    assert (saved := await download.value).suggested_filename == "chart.png"
    assert (await saved.path()).read_bytes() == picture.read_bytes()


async def test_a_question_is_answered_by_button_or_in_words_and_is_no_card(world, page):
    asked = call("ask_user", question="Approval needed\u202e", choices=["Approve", '"<b>"'])
    world.model.on(
        "go", asked, call("ask_user", question="Why?"), call("ask_user", question="And?"), "done"
    )
    await enter(world, page)
    await say(page, "go")
    question = page.get_by_role("group", name="A question")
    await expect(question).to_contain_text("Approval needed⟨U+202E⟩")
    await expect(question.get_by_role("button")).to_have_text(["1. Approve", '2. "<b>"', "Answer"])
    await button(page, "Answer").click()
    await expect(question.get_by_role("alert")).to_have_text("The answer is empty.")
    await button(page, '2. "<b>"').click()
    await expect(question).to_have_count(2)
    await page.get_by_label("Your answer").fill("in the field")
    await page.get_by_label("Your answer").press("Enter")
    await expect(question).to_have_count(3)
    await say(page, "in the box")
    await expect(answers(page)).to_have_text(["done"])
    given = ['"<b>"', "in the field", "in the box"]
    assert texts(world.model.requests[-1], "tool") == [f"admin answers: {text}" for text in given]
    await expect(page.locator(".verdict")).to_have_text([f"Answered by admin: {t}" for t in given])
    await expect(page.locator(".card, .tool")).to_have_count(0)


async def test_a_card_for_an_edit_shows_the_diff(world, page):
    write = call("write_file", path="a.txt", content="same\nold\n")
    world.model.on("go", write, call("edit_file", path="a.txt", old="old", new="<b>\u200b"))
    await enter(world, page, guard=[allow("write_file")])
    await say(page, "go")
    await expect(page.locator(".card .removed")).to_have_text("-old")
    await expect(page.locator(".card .added")).to_have_text("+<b>⟨U+200B⟩")


async def test_cards_offer_grants_count_votes_and_extend_a_budget(world, page):
    pair = {"tool": "shell", "match": {"command": "* two"}, "action": "ask", "quorum": 2}
    costly = Reply(calls=mark("one").calls, tokens=60_000)
    replies = iter([mark("one"), mark("two"), costly, Reply("done")])
    world.model.intercept = lambda request: next(replies)
    guard = [pair | {"approvers": ["web:admin", "web:ada"]}]
    await enter(world, page, guard=guard, limits={"daily_tokens_per_user": 50_000})
    ada = await world.api.data("POST", "/api/v1/tokens", {"user": "ada", "role": "approver"})
    await say(page, "go")
    await button(page, "Allow in this session").click()
    await expect(page.locator(".verdict")).to_contain_text("allowed in this session")
    buttons = page.locator(".card").get_by_role("button")
    await expect(buttons).to_have_text(["Approve", "Deny"])
    await button(page, "Approve").click()
    await expect(page.locator(".votes b")).to_have_text("1 of 2 approvals")
    await expect(page.locator(".votes li")).to_have_text(["✓ admin web:admin", "Not yet: web:ada"])
    await expect(buttons).to_have_text(["Counted", "Deny"])
    [asked] = await world.api.pending()
    await world.api.data(
        "POST", f"/api/v1/approvals/{asked['approvalId']}/approve", token=ada["token"]
    )
    await expect(buttons).to_have_text(["Extend", "Stop"])
    await button(page, "Extend").click()
    await expect(answers(page)).to_have_text(["done"])
    assert (world.marks("one"), world.marks("two")) == (2, 1)


async def test_files_stay_with_an_edited_message_and_go_with_a_steer(world, page):
    world.model.intercept = lambda _: Reply("slow answer", midway=go)
    go, box = asyncio.Event(), page.get_by_role("textbox", name="Message")
    await enter(world, page)
    await box.evaluate(HAND_OVER, ["paste", "a.txt"])
    await say(page, "one")
    await expect(answers(page)).to_have_text(["slow"])
    await box.evaluate(HAND_OVER, ["drop", "b.txt"])
    await say(page, "this too", press="Steer")
    await expect(page.get_by_text("not read yet")).to_be_visible()
    go.set()
    await expect(button(page, "Retry")).to_be_visible()
    assert "by drop" in str(world.model.requests[1])
    await button(page, "Edit").first.click()
    await say(page, "two")
    await eventually(lambda: len(world.model.requests) == 3)
    assert "by paste" in str(world.model.requests[2])
