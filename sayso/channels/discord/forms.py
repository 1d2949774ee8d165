"""Build a Discord modal from a form, and read what a person typed into it."""

from collections.abc import Mapping

import discord

from sayso.channels.markup.layout import utf16_head
from sayso.channels.port import Form, FormLimits
from sayso.runtime.core.values import Json

LIMITS = FormLimits(fields=5, characters=4000)
LABEL_UNITS, HINT_UNITS = 45, 100


def modal(form: Form, typed: Mapping[str, str]) -> discord.ui.Modal:
    """Build the modal. `typed` replaces the texts of fields, by their keys."""
    built = discord.ui.Modal(title=utf16_head(form.title, LABEL_UNITS), custom_id=form.data)
    if form.note:
        built.add_item(discord.ui.TextDisplay(discord.utils.escape_markdown(form.note)))
    for field in form.fields:
        box: discord.ui.TextInput[discord.ui.Modal] = discord.ui.TextInput(
            custom_id=field.key,
            style=discord.TextStyle.paragraph,
            default=typed.get(field.key, field.text) or None,
            required=False,
        )
        label, hint = utf16_head(field.label, LABEL_UNITS), utf16_head(field.hint, HINT_UNITS)
        built.add_item(discord.ui.Label(text=label, description=hint or None, component=box))
    # A stopped modal is not stored. It arrives through `on_interaction`, even after a restart.
    built.stop()
    return built


def texts_in(submitted: Json) -> dict[str, str]:
    boxes = (label["component"] for label in submitted["components"] if "component" in label)
    return {box["custom_id"]: box.get("value") or "" for box in boxes}
