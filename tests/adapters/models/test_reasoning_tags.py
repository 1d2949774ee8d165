"""Reasoning that a server leaves in the text is not part of the answer."""

import pytest

from sayso.adapters.models.reasoning_tags import ReasoningSplitter
from sayso.runtime.models.adaptations import Adaptations
from tests.support.asking import Heard

HARMONY_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


def split(text, size, adaptations=None, heard=None):
    splitter = ReasoningSplitter(heard := heard or Heard(), adaptations)
    for start in range(0, len(text), size):
        splitter.feed(text[start : start + size])
    assert splitter.end() == heard.text
    return heard.text, heard.thought.strip()


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    "text",
    [
        *(f"<{n}>a < b</{n}>\n\nIt is 4." for n in ("think", "THINKING", "thought", "reasoning")),
        "\n<seed:think>\na < b\n</seed:think>It is 4.",
        "<think> a < b </think> It is 4.",
        "<think>a <</think><think> b</think></think>It is 4.",
        "[THINK]a < b[/THINK]It is 4.",
        "◁think▷a < b◁/think▷It is 4.",
        "<|channel>thought\na < b<channel|>It is 4.",
        "a < b\n</think>\n\nIt is 4.",
        "a < b</thinking>It is 4.",
        f"<|channel|>analysis<|message|>a < b{HARMONY_FINAL}It is 4.<|return|>",
        f"a < b{HARMONY_FINAL}It is 4.",
        "analysisa < bassistantfinalIt is 4.",
        "It is<think>a < b</think> 4.",
    ],
)
def test_reasoning_is_taken_out(text, size):
    assert split(text, size) == ("It is 4.", "a < b")


@pytest.mark.parametrize("size", [1, 3, 1000])
@pytest.mark.parametrize(
    "text",
    [
        "Models put <think> before their thoughts, and </think> after them.",
        "<think> and </think> are tags.",
        "</think> is the closing tag.",
        "It ends at `</think>`, like so:\n```\nhm\n</think>\n```\nDone.",
        'Split at "</think>" or at (</think>).',
        '{"end": "x</think>"}',
        "<result>\n<reasoning>Because.</reasoning>\n</result>",
        "Write this:\n<think>\nand nothing more",
        "Your XML lacks its last line:\n</analysis>\nAdd it.",
        "<analysis>\nSales rose.\n</analysis>",
        "[Think] about it.",
        "<think>是开始标签，用<think>...</think>包裹。",
        "<thinner> words, a [link] and <",
        "<|channel|>commentary to=functions.look<|message|>{}",
    ],
)
def test_text_about_such_tags_stays(text, size):
    assert split(text, size)[0] == text


@pytest.mark.parametrize("size", [1, 1000])
@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("用户在问。\n</think>是的，可以。", "是的，可以。"),
        ("<think>是的，用户在问候</think>你好", "你好"),
        ("<think>...</think>Hi", "Hi"),
        ('The user said "hi"</think>Hello', "Hello"),
        ("The user wants 4. </think> It is 4.", "It is 4."),
        ("<think>a</think><reasoning>why</reasoning>4", "<reasoning>why</reasoning>4"),
    ],
)
def test_a_tag_is_obeyed_whatever_words_stand_beside_it(text, answer, size):
    assert split(text, size)[0] == answer


def test_a_reply_that_is_only_reasoning_is_empty():
    assert split("<think>a < b", 2) == split("a < b\n</think>\n", 2) == ("", "a < b")


def test_after_a_closing_tag_alone_no_reasoning_is_shown_until_the_model_stops_doing_that():
    class NeverWithdrawn(Heard):
        def restart(self):
            raise AssertionError("Reasoning was shown as the answer.")

    adaptations = Adaptations()
    split("hm\n</think>Yes.", 2, adaptations)
    assert split("hm\n</think>No.", 2, adaptations, NeverWithdrawn()) == ("No.", "hm")
    assert split("Plain.", 2, adaptations) == ("Plain.", "")
    ReasoningSplitter(heard := Heard(), adaptations).feed("Streamed")
    assert heard.text == "Streamed"
