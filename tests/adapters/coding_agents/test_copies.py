"""The small agent on a private copy, under bubblewrap."""

import pytest

from tests.fakes.model import call
from tests.support.api import eventually
from tests.support.coding import Coder, bash, small, unasked
from tests.support.projects import REAL_WORK

pytestmark = REAL_WORK
SOUP = unasked("sed -i 's/dish 2$/soup/' menu.txt")


@pytest.fixture
def start(world, inference):
    return lambda **more: Coder(world).start(small(inference, world), **more)


async def test_a_denied_card_goes_back_to_the_agent(inference, start):
    coder = await start(workspace={"setup": "echo No such package; false"})
    inference.script(SOUP, "Soup.", unasked("echo tea >> menu.txt"), "And tea.", "As you wish.")
    run = await coder.say("Cook.")
    assert "No such package" in inference.last and "soup" not in coder.read("menu.txt")
    run = await coder.approve(run, choice="deny", reason="Add tea.")
    assert "Add tea." in inference.last and "+tea" in (await coder.card(run))["diff"]
    run = await coder.approve(run, choice="deny")
    assert run["content"] == "As you wish." and "tea" in coder.in_copy("menu.txt")


async def test_the_rules_for_files_bind_what_it_wrote_unasked(inference, start):
    coder = await start(guard=[{"tool": "edit_file", "match": {"path": "docs/"}, "action": "deny"}])
    inference.script(unasked("echo Burn it. > docs/guide.md"), "Done.", "I may not.")
    assert (await coder.say("Cook."))["content"] == "I may not."
    assert coder.read("docs/guide.md") == "Cook slowly.\n" and "Guard rule 1" in inference.last


async def test_a_conflict_is_merged_into_the_copy_for_the_agent(inference, start):
    coder = await start()
    resolve = unasked("sed -i '/^[<=>|]/d' menu.txt")
    inference.script(SOUP, "Soup.", resolve, "Both.")
    run = await coder.say("Cook.")
    (coder.real / "menu.txt").write_text(coder.read("menu.txt").replace("dish 2\n", "stew\n"))
    run = await coder.approve(run)
    assert "Conflicts: menu.txt" in inference.last
    assert (await coder.approve(run))["content"].endswith("applied to the real folder.")
    assert "soup\n" in coder.read("menu.txt") and "stew\n" in coder.read("menu.txt")


async def test_a_kill_during_a_call_loses_no_work(world, inference, start):
    coder = await start(spawn=True)
    inference.script(bash("echo half > work.txt; sleep 300"), "It is half done.")
    run = await coder.submit("Cook.")
    await eventually(lambda: coder.copies() and coder.in_copy("work.txt"))
    await world.spawn()
    card = await coder.card(await world.api.reaches(run, "PAUSED"))
    assert "+half" in card["diff"] and "Its outcome is unknown" in inference.last


async def test_as_a_sub_agent_it_asks_to_start_and_its_caller_applies(world, inference, start):
    coder = await start(workspace={"first_agent": True})
    inference.script(SOUP, "Soup.")
    delegate = call("delegate", agent="coder", task="Cook.")
    world.model.on("Hand it on.", delegate, call("apply_changes", summary="Soup."), "Done.")
    run = await world.api.chat("Hand it on.")
    assert (await coder.card(run))["tool"] == "coding_agent"
    assert await world.api.decide(run) == 200

    async def offered():
        return [card for card in await world.api.pending() if card["tool"] == "apply_changes"]

    [card] = await eventually(offered)
    assert "+soup" in card["diff"] and coder.results() == ["Soup."]


async def test_it_reaches_only_the_listed_hosts_and_none_of_saysos_files(world, inference, start):
    own = f"127.0.0.1:{world.port}"
    coder = await start(shell={"hosts": [own], "network": True, "env": {"OVEN": "hot-enough"}})
    tries = (
        f"curl -sf {own}/readyz",
        f"curl -sf -d x {own}/readyz",
        f"curl -sf --noproxy '*' {own}/readyz",
        f"cat {world.config}",
        f"cat {coder.real}/.env",
        "printenv OVEN",
    )
    inference.script(*map(unasked, tries), "Done.")
    assert (await coder.say("Look around."))["content"] == "Done."
    assert [ok for _, _, ok in coder.calls()] == [True] + [False] * 5
