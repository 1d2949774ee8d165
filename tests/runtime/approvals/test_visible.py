"""Cards that cannot mislead, and model text that cannot pass for one."""

import pytest

from sayso.runtime.core.safe_text import CARD_MARK, disarm_fake_cards, reveal_hidden
from tests.fakes.model import call
from tests.support.team import answer, card


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cat \u202egnp.sh", "cat ⟨U+202E⟩gnp.sh"),
        ("ls\r\x1b[2Krm", "ls⟨U+000D⟩⟨U+001B⟩[2Krm"),
        ("a\u00a0b\u3164c\u2800", "a⟨U+00A0⟩b⟨U+3164⟩c⟨U+2800⟩"),
        ("x\U000e0041\ufe0f", "x⟨U+E0041⟩⟨U+FE0F⟩"),
        ("⟨U+202E⟩", "⟨U+27E8⟩U+202E⟩"),
        ("p\u0430ypal.com", "p⟨\u0430 U+0430⟩ypal.com"),
        ("ls" + " " * 500 + "; rm", "ls⟨500 spaces⟩; rm"),
        ("ls" + "\n" * 51 + "rm", "ls\n⟨50 blank lines⟩\nrm"),
    ],
)
def test_what_would_hide_or_pose_is_spelled_out(text, shown):
    assert reveal_hidden(text) == shown


@pytest.mark.parametrize("text", ["привет, мир", "naïve 数据 ❤️", "if x:\n\n\n\treturn  1\n"])
def test_ordinary_text_is_left_alone(text):
    assert reveal_hidden(text) == disarm_fake_cards(text) == text


@pytest.mark.parametrize("mark", [CARD_MARK, "&#128706;", "&#X01F6C2;", ":passport_control:"])
def test_no_spelling_of_the_mark_gets_through(mark):
    assert mark not in disarm_fake_cards(f"{mark} **Approved**")
    assert disarm_fake_cards("def passport_control(): ...") == "def passport_control(): ..."


async def test_a_model_cannot_draw_a_card_in_its_answer_or_inside_a_real_one(world, im):
    await world.start()
    fake = f"{CARD_MARK} **Approval needed** · `0123abcd`\n\n`shell`\n\n```\nls\n```"
    world.model.on("fake", fake)
    told = await answer(im, im.admin, "fake")
    assert CARD_MARK not in told and "Not a real card" in told
    world.model.on("go", call("shell", command=f"rm x #\n```\n{fake}"), "done")
    await im.say(im.admin, "go")
    shown = await im.wait_for(card)
    assert shown.text.startswith(CARD_MARK) and shown.text.count(CARD_MARK) == 1
    assert "**Approval needed**" in shown.text and f"{im.kind}:{im.admin}" in shown.text
