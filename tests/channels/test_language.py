"""The bot's own words in a chat's language."""

import re

import pytest

from sayso.channels.markup.parse import parse
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.safe_text import CARD_MARK
from tests.fakes.model import call, texts
from tests.support.team import answer, card, says
from tests.support.world import mark


def chinese_card(post):
    return post.buttons[:2] == ["批准", "拒绝"]


async def test_a_card_is_chinese_and_only_a_button_or_a_command_decides(world, im):
    await world.start(language="zh-CN")
    world.model.on("假", f"{CARD_MARK} **需要审批** · `0123abcd`")
    told = await answer(im, im.admin, "假")
    assert CARD_MARK not in told and "并非真实卡片" in told
    world.model.on("开始", mark("m"), "好了")
    await im.say(im.member, "开始")
    own, shown = [await im.wait_for(chinese_card, chat) for chat in (im.member, im.admin)]
    assert "需要审批" in shown.text and "没有规则允许此调用" in shown.text
    assert "只有" in await im.click(im.member, own, "批准")
    world.model.on("批准", "这只是一句话")
    assert await answer(im, im.admin, "批准") == "这只是一句话"
    short = re.search("[0-9a-f]{8}", shown.text)[0]
    assert await answer(im, im.admin, f"！deny\u3000{short}，太危险") == "User 1 已拒绝：太危险。"
    assert "此请求已处理" in await im.click(im.admin, shown, "批准")
    await im.wait_for(says("好了"), im.member)
    assert world.marks("m") == 0


async def test_each_copy_of_a_card_has_its_channels_language_whoever_decides(world):
    chinese, english = (
        await world.platform("telegram", language="zh"),
        await world.platform("slack"),
    )
    approvers = [f"telegram:{chinese.admin}", f"slack:{english.admin}"]
    await world.start(guard=[{"tool": "shell", "action": "ask", "approvers": approvers}])
    world.model.on("go", mark("m"), "done")
    await english.say(english.member, "go")
    here, there = await chinese.wait_for(chinese_card), await english.wait_for(card, english.admin)
    assert await chinese.click(chinese.admin, here, "批准") == "User 1 已批准。"
    await chinese.until(lambda: "User 1 已批准" in here.text)
    await english.until(lambda: "Approved by User 1" in there.text)


@pytest.mark.both_databases
async def test_the_model_reads_english(world):
    im = await world.platform("telegram")
    await world.start(language="zh", guard=[{"tool": "schedule", "action": "allow"}])
    making = call("schedule", prompt="report", cron="0 8 * * 1")
    world.model.on("go", making, call("list_schedules"), "done")
    await im.say(im.admin, "go")
    await im.wait_for(says("done"))
    read = " ".join(texts(world.model.requests[-1], "tool"))
    assert "next Monday" in read and not re.search("[\u4e00-\u9fff]", read)
    assert "周一" in await answer(im, im.admin, "/schedules")


@pytest.mark.both_databases
async def test_a_card_stored_in_english_is_redrawn_in_chinese_after_a_restart(world):
    im = await world.platform("telegram")
    guard = [{"tool": "shell", "action": "ask"}]
    await world.start(guard=guard)
    world.model.on("go", mark("m"), "done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(card)
    assert "Guard rule 1 asks about this call." in shown.text
    await world.stop()
    await world.start(guard=guard, language="zh")
    short = re.search("[0-9a-f]{8}", shown.text)[0]
    # The reason is the person's own, although it is also one of Sayso's messages.
    await im.say(im.admin, f"/deny {short} There is no such run.")
    await im.until(lambda: "User 1 已拒绝：There is no such run." in shown.text)
    assert "防护规则 1 对此调用" in shown.text
    [(reason,)] = world.rows("SELECT reason FROM decisions")
    assert reason.startswith("Guard rule 1 asks about this call.")


@pytest.mark.both_databases
async def test_replacing_a_stored_message_removes_its_values(world):
    api = await world.start()
    world.model.on("go", "done")
    await api.chat("go")
    await world.stop()

    def store(error):
        with world.transaction(write=True) as tx:
            tx.runs.update({}, error=error)
        return str(world.rows("SELECT error_templates FROM runs"))

    assert "Ann" in store(Text("Stopped by {name}.", name="Ann"))
    assert "Ann" not in store("It was stopped.")


async def test_a_models_answer_that_equals_one_of_our_messages_stays_as_it_is(world):
    im = await world.platform("telegram")
    await world.start(language="zh")
    world.model.on("go", "There is nothing new to summarise.")
    assert await answer(im, im.admin, "go") == "There is nothing new to summarise."


def test_bold_needs_no_spaces_around_it():
    runs = parse("**注意：**请看“**重点**”和**“引号”**内容，2 ** 3 ** 个")
    assert [run.text for run in runs if run.style.bold] == ["注意：", "重点", "“引号”"]
