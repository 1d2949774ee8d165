"""Matrix's markup, reactions and message bodies. These tests need no server."""

import json

import pytest

from sayso import config
from sayso.channels.markup.matrix import render
from sayso.channels.matrix import body, buttons
from sayso.runtime.core.values import Button, Mention


@pytest.mark.parametrize(
    ("markdown", "html"),
    [
        ("plain words", None),
        ("[Ann](https://matrix.to/#/@ann:example.org)", None),
        (
            "**a** *b* ~~c~~ `<d>`",
            "<strong>a</strong> <em>b</em> <del>c</del> <code>&lt;d&gt;</code>",
        ),
        ('<img src="x"> &', '&lt;img src="x"&gt; &amp;'),
        ("[a](https://example.com/?a=1&b=2)", '<a href="https://example.com/?a=1&amp;b=2">a</a>'),
        ("a\n\nb\n\n> c\n> d\n\ne", "a<br><br>b<blockquote>c<br>d</blockquote>e"),
        ("a\n```sh\nx <y\nz\n```", 'a<pre><code class="language-sh">x &lt;y\nz</code></pre>'),
        ("- a\n    - b", "• a<br>\xa0\xa0\xa0\xa0• b"),
    ],
)
def test_markdown_becomes_html(markdown, html):
    [part] = render(markdown)
    assert part.rich == html


def test_only_a_mention_notifies():
    ann = Mention("⟨0⟩", "@ann:example.org", "matrix:@ann:example.org")
    [part] = render("⟨0⟩ and @bob:example.org", [ann])
    assert (part.plain, part.mentions) == ("@ann:example.org and @bob:example.org", (ann,))
    assert part.rich.count("<a ") == 1


@pytest.mark.parametrize("piece", ["😀", "&", '"', "**a** "])
def test_a_part_fits_an_event_once_it_is_encrypted(piece):
    for part in render(piece * 20_000):
        assert len(json.dumps([part.plain, part.rich])) * 4 / 3 < 50_000


def test_each_button_has_its_own_reaction():
    offered = [Button("Run again", "retry:1", "primary"), Button("Too", "too:1", "primary")]
    offered += [Button(str(n), f"answer{n}:1") for n in range(24)]
    assigned = buttons.assign(offered)
    assert list(assigned.values()) == offered and all(map(buttons.may_be_button, assigned))


def test_a_reply_loses_its_copy_of_the_earlier_message_and_that_messages_mentions():
    pill = '<a href="https://matrix.to/#/@bot:x">Bot</a>'
    content = {
        "body": "> <@bot:x> May I?\n> Well?\n\n!approve",
        "formatted_body": f"<mx-reply>{pill} May I?</mx-reply>!approve",
        "m.relates_to": {"m.in_reply_to": {"event_id": "$card"}},
    }
    assert body.read({"type": "m.room.message", "content": content}) == ("!approve", ())
    assert body.pills(content) == {}


def test_only_its_sender_can_edit_a_message():
    message = {"event_id": "$1", "sender": "@ann:x", "content": {"body": "old"}}
    relation = {"rel_type": "m.replace", "event_id": "$1"}
    edit = {"content": {"m.new_content": {"body": "new"}, "m.relates_to": relation}}
    assert body.with_edit(message, edit | {"sender": "@bob:x"}) is message
    assert body.with_edit(message, edit | {"sender": "@ann:x"})["content"]["body"] == "new"


@pytest.mark.parametrize(
    "target",
    [
        {"type": "m.reaction", "content": {"m.relates_to": {}}},
        {"content": {"m.relates_to": {"rel_type": "m.replace", "event_id": "$0"}}},
    ],
)
def test_an_edit_that_no_client_would_show_is_no_message(target):
    common = {"type": "m.room.message", "sender": "@ann:x"}
    relation = {"rel_type": "m.replace", "event_id": "$1"}
    edit = common | {"content": {"m.new_content": {"body": "!approve"}, "m.relates_to": relation}}
    event = common | {"event_id": "$1"} | target
    assert body.with_edit(event, edit) is event


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        ('token = "t"', "matrix needs homeserver"),
        ('token = "t"\nhomeserver = "http://127.0.0.1"\nadmins = ["ann"]', "not one person's id"),
        ('token = "t"\napi_base = "http://127.0.0.1"', "homeserver in place of api_base"),
    ],
)
def test_a_mistake_in_the_settings_is_named(tmp_path, keys, error):
    (file := tmp_path / "sayso.toml").write_text(f"[channels.matrix]\n{keys}")
    with pytest.raises(config.SettingsError, match=error):
        config.load(file, {})
