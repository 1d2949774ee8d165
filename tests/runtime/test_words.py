"""Every language has all of Sayso's own words, and nothing else."""

import re
import string

import pytest
from hatchling.builders.wheel import WheelBuilder

from sayso.runtime.approvals import cards
from sayso.runtime.core import safe_text
from sayso.runtime.core.i18n import CATALOGUES, LANGUAGES, catalogue, tr, translate, use_language
from tests.support import wording

each_language = pytest.mark.parametrize("code", [code for code in LANGUAGES if code != "en"])


def fields(text):
    return {part[1:] for part in string.Formatter().parse(text) if part[1] is not None}


@each_language
def test_nothing_lacks_a_translation(code):
    given, _, told, _ = wording.in_python()
    assert (given | wording.in_templates()) - set(catalogue(code)) == set()
    assert wording.in_scripts() == set(catalogue(code, "scripts"))
    assert told - set(map(wording.shape, catalogue(code, "messages"))) == set()


def test_no_post_button_or_template_has_words_that_cannot_be_translated():
    assert wording.in_python()[1] == set()
    assert {(f.name, w) for f in wording.TEMPLATES for w in wording.bare_in_template(f)} == set()


@each_language
def test_no_translation_outlives_its_english(code):
    given, _, _, strings = wording.in_python()
    messages, source = set(catalogue(code, "messages")), "\n".join(strings)
    assert set(catalogue(code)) - messages - given - wording.in_templates() <= wording.in_scripts()
    pieces = {piece for message in messages for piece in re.split(r"{\w+}", message)}
    assert {piece for piece in pieces if piece.strip(" .:") not in source} == set()


@each_language
def test_a_translation_keeps_its_placeholders_and_commands(code):
    for file in (CATALOGUES / code).iterdir():
        for english, text in catalogue(code, file.stem).items():
            assert text.strip() and fields(text) == fields(english), english
            assert set(re.findall(r"(?<![\w*])/[a-z]+", english)) <= set(
                re.findall(r"/[a-z]+", text)
            )
            assert text == catalogue(code)[english], "Two files translate it differently."


@each_language
def test_buttons_that_differ_in_english_differ_in_translation(code):
    labels = {label for choices in cards.CHOICES.values() for label in choices.values()}
    labels |= set(cards.GRANTS.values())
    with use_language(code):
        assert len(set(map(tr, labels))) == len(labels)


@pytest.mark.parametrize("code", LANGUAGES)
@pytest.mark.parametrize("dot", ["·", "・"])
def test_no_heading_of_a_card_gets_through_in_any_language(code, dot):
    titles = [title for kind, title in cards.TITLES.items() if kind != "question"]
    with use_language(code):
        fakes, warning = [f"**{tr(t)}** {dot} `0123abcd`" for t in titles], tr("(Not a real card)")
    assert all(safe_text.disarmed(fake).startswith(f"**{warning} ") for fake in fakes)


@pytest.mark.parametrize(
    ("english", "chinese"),
    [
        (
            "No rule allows this call. The path leads to a. b.",
            "没有规则允许此调用。该路径实际指向 a. b。",
        ),
        ("Stopped by Expired {x}.", "已被 Expired {x} 停止。"),
        ("Only an admin can decide this.", "只有 管理员 可以审批此请求。"),
        ("Whatever a provider says.", "Whatever a provider says."),
        ("Expired. " * 100 + "Expired", "Expired. " * 100 + "Expired"),
    ],
    ids=["a series", "a name", "a message inside", "not ours", "too many to match"],
)
def test_a_stored_message_is_retold_and_what_it_quotes_is_kept(english, chinese):
    assert translate(english) == english
    with use_language("zh"):
        assert translate(english) == chinese


def test_the_wheel_holds_every_catalogue():
    shipped = {
        file.path for file in WheelBuilder(str(wording.SOURCE.parent)).recurse_included_files()
    }
    assert set() < set(map(str, CATALOGUES.glob("*/*.toml"))) <= shipped
