"""The catalogues match the source, and a message is translated from its template and values."""

import copy
import dataclasses
import pickle
import re
import string

import orjson
import pytest
from hatchling.builders.wheel import WheelBuilder

from sayso.adapters import documents
from sayso.adapters.child_process import Unreadable
from sayso.adapters.store import message_templates
from sayso.runtime.approvals import cards
from sayso.runtime.core import safe_text
from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import (
    CATALOGUES,
    LANGUAGES,
    Text,
    as_text,
    catalogue,
    sentences,
    tr,
    translate,
    use_language,
    with_full_stop,
)
from sayso.runtime.core.records import Vote
from sayso.runtime.core.secrets import Secrets
from sayso.web.page import render
from tests.support import wording

each_language = pytest.mark.parametrize("code", [code for code in LANGUAGES if code != "en"])


def fields(text):
    return {part[1:] for part in string.Formatter().parse(text) if part[1] is not None}


def chinese(message):
    with use_language("zh"):
        return translate(message)


def stopped_by(name):
    return Text("Stopped by {name}.", name=name)


@each_language
def test_nothing_lacks_a_translation(code):
    assert (wording.in_python().keys | wording.in_templates()) - set(catalogue(code)) == set()
    assert wording.in_scripts() == set(catalogue(code, "scripts"))


def test_no_message_post_button_or_template_has_words_that_cannot_be_translated():
    assert wording.in_python().untranslatable == set()
    assert {(f.name, w) for f in wording.TEMPLATES for w in wording.bare_in_template(f)} == set()


def test_each_message_is_given_the_values_of_its_template():
    assert wording.in_python().mismatched == set()


def test_the_search_of_the_source_finds_each_kind_of_mistake():
    found = wording.Found().read(
        'Invalid("A new one."), Invalid(f"No {thing}."), Invalid(Text("No {thing}.", name=1))'
    )
    assert found.keys == {"A new one.", "No {thing}."}
    assert (found.untranslatable, found.mismatched) == ({"No {}."}, {"No {thing}."})


@each_language
def test_no_translation_outlives_its_english(code):
    found = wording.in_python()
    messages = set(catalogue(code, "messages"))
    assert messages - found.keys - found.literals == set()
    used = found.keys | wording.in_templates() | wording.in_scripts()
    assert set(catalogue(code)) - messages - used == set()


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
    assert all(safe_text.disarm_fake_cards(fake).startswith(f"**{warning} ") for fake in fakes)


@pytest.mark.parametrize(
    ("message", "english", "translated"),
    [
        ("There is no such run.", "There is no such run.", "没有这次运行。"),
        (
            sentences(
                with_full_stop("No rule allows this call"),
                with_full_stop(Text("The path leads to {path}", path="a. b")),
            ),
            "No rule allows this call. The path leads to a. b.",
            "没有规则允许此调用。该路径实际指向 a. b。",
        ),
        (
            Text("Only {who} can decide this.", who=Text("an admin")),
            "Only an admin can decide this.",
            "只有 管理员 可以审批此请求。",
        ),
        (
            sentences("A provider's {own} words.", stopped_by("Ann")),
            "A provider's {own} words. Stopped by Ann.",
            "A provider's {own} words. 已被 Ann 停止。",
        ),
    ],
    ids=["a literal", "two sentences", "a message as a value", "a sentence that is not ours"],
)
def test_a_message_is_english_until_it_is_translated(message, english, translated):
    with use_language("zh"):
        raised = str(Invalid(message))
    assert raised == translate(raised) == english
    assert chinese(raised) == translated


@pytest.mark.parametrize("name", ["Expired", "an admin", "Stopped by Ann.", "{name} {0} {"])
def test_a_value_is_kept_even_if_it_reads_like_one_of_our_messages(name):
    assert chinese(stopped_by(name)) == f"已被 {name} 停止。"


def test_finished_english_is_not_matched_against_the_templates():
    assert chinese("Stopped by Ann.") == "Stopped by Ann."


def test_thousands_of_sentences_can_be_joined():
    assert chinese(sentences(*[stopped_by("Ann")] * 3000)) == "已被 Ann 停止。" * 3000


def test_masking_reaches_the_values_and_keeps_the_message_translatable():
    secret = "sk-0123456789"
    message = sentences(stopped_by(secret), as_text(f"It said {secret}."))
    masked = Secrets([secret]).mask(message)
    assert masked == "Stopped by [secret]. It said [secret]."
    assert chinese(masked) == "已被 [secret] 停止。It said [secret]."
    assert secret not in message_templates.dump(masked)


def test_a_secret_that_crosses_the_edge_of_a_value_leaves_only_masked_english():
    masked = Secrets(["by 0123456789"]).mask(stopped_by("0123456789"))
    assert (chinese(masked), message_templates.dump(masked)) == ("Stopped [secret].", None)


def test_a_message_survives_copying_and_is_plain_english_in_json():
    message = sentences(stopped_by("{name}"), "Expired")
    in_a_dict = dataclasses.asdict(Vote("sayso", "Sayso", "deny", message))["reason"]
    for same in (copy.deepcopy(message), pickle.loads(pickle.dumps(message)), in_a_dict):
        assert (same, chinese(same)) == (message, chinese(message))
    assert orjson.dumps(message) == b'"Stopped by {name}. Expired"'


def test_a_page_escapes_the_values():
    page = render.templates.from_string("{{ message }} {{ message|translate }}")
    with use_language("zh"):
        html = page.render(message=stopped_by("<b>"))
    assert html == "Stopped by &lt;b&gt;. 已被 &lt;b&gt; 停止。"


async def test_a_refusal_from_a_parsers_process_can_be_translated():
    with pytest.raises(Unreadable) as refusal:
        await documents.text_of(b"PK\x03\x04" + bytes(100), "broken.docx", "")
    assert str(refusal.value).values and not chinese(str(refusal.value)).isascii()


def test_each_kind_of_stored_field_gets_its_messages_back():
    message, english = stopped_by("Ann"), "Stopped by Ann."
    vote = Vote("sayso", "Sayso", "deny", message)
    [restored] = message_templates.restore(
        (dataclasses.replace(vote, reason=english),), message_templates.dump((vote,))
    )
    warnings = message_templates.restore(
        ("Other.", english), message_templates.dump(("Other.", message))
    )
    data = message_templates.restore(
        {"text": english, "n": [1]}, message_templates.dump({"text": message})
    )
    assert set(map(chinese, (restored.reason, warnings[1], data["text"]))) == {"已被 Ann 停止。"}
    assert (warnings[0], data["n"]) == ("Other.", [1])


@pytest.mark.parametrize(
    "stored", [message_templates.dump(stopped_by("Bob")), "[", "[[1, 2]]", "7"]
)
def test_a_stale_or_damaged_template_leaves_the_stored_english(stored):
    assert chinese(message_templates.restore("Stopped by Ann.", stored)) == "Stopped by Ann."


def test_the_wheel_holds_every_catalogue():
    shipped = {
        file.path for file in WheelBuilder(str(wording.SOURCE.parent)).recurse_included_files()
    }
    assert set() < set(map(str, CATALOGUES.glob("*/*.toml"))) <= shipped
