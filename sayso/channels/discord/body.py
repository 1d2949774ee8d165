"""All that a Discord message shows: its sender's words and files, and what others wrote."""

from collections.abc import Iterator
from typing import Any

import discord
from yarl import URL

from sayso.channels import quotes
from sayso.channels.files import attachment
from sayso.channels.port import Quote
from sayso.channels.quotes import lines, linked, tagged
from sayso.runtime.core.values import Json

# An embed may name a picture on any host. Only Discord's own copy of it is fetched.
MEDIA_HOSTS = (".discordapp.net", ".discordapp.com")

Shown = discord.Message | discord.MessageSnapshot


def read(message: discord.Message) -> tuple[str, tuple[Json, ...], tuple[Quote, ...]]:
    """The sender's own words and files, and everything else that the message shows."""
    text, key, shared = _words(message), str(message.id), []
    if poll := message.poll:
        answers = ((answer.text, answer.vote_count) for answer in poll.answers)
        text = lines(text, quotes.poll(poll.question, answers))
    if any(rest := _supplied(message)):
        shared.append(Quote(key, "Shown in the message", *rest))
    for snapshot in message.message_snapshots:  # Discord does not say who wrote one.
        words, pictures = _supplied(snapshot)
        words, files = lines(_words(snapshot), words), _files(snapshot, message) + pictures
        words = words or ("" if files else "[Nothing that a bot can see]")
        shared.append(Quote(key, quotes.forwarded_from(None), words, files))
    return text, _files(message, message), tuple(shared)


def components(shown: Shown) -> list[Any]:
    return getattr(shown, "components", [])  # The library leaves it unset if Discord omits it.


def _words(shown: Shown) -> str:
    described = (file for file in shown.attachments if file.description)
    return lines(shown.content, *(tagged(file.filename, file.description) for file in described))


def _files(shown: Shown, message: discord.Message) -> tuple[Json, ...]:
    origin = {"origin": [str(message.channel.id), str(message.id)]}  # To renew `ref`.
    found = [
        attachment(one.filename, one.url, one.size, one.content_type, voice=one.is_voice_message())
        | origin
        for one in shown.attachments
    ]
    found += [
        attachment(f"{sticker.name}.{sticker.format.file_extension}", sticker.url, None, None)
        for sticker in shown.stickers
        if sticker.format is not discord.StickerFormatType.lottie
    ]
    return tuple(found)


def _supplied(shown: Shown) -> tuple[str, tuple[Json, ...]]:
    """The words and media of embeds, components and stickers, none of which a person types."""
    embeds: list[Any] = [] if shown.flags.suppress_embeds else [e.to_dict() for e in shown.embeds]
    parts = [part for one in components(shown) for part in _parts(one)]
    text = lines(
        *map(_embed, embeds),
        *map(_component, parts),
        *(tagged("Sticker", sticker.name) for sticker in shown.stickers),
    )
    addresses = [embed.get("image", {}).get("proxy_url") for embed in embeds]
    addresses += [
        part.media.proxy_url or part.media.url for part in parts if hasattr(part, "media")
    ]
    known = {URL(one.url).path for one in shown.attachments}
    hosted = [URL(url) for url in addresses if url and _is_discords(url)]
    return text, tuple(
        attachment(url.name, str(url), None, None) for url in hosted if url.path not in known
    )


def _is_discords(address: str) -> bool:
    return address.startswith("https://") and f".{URL(address).host}".endswith(MEDIA_HOSTS)


def _embed(embed: Json) -> str:
    author = embed.get("author", {})
    return lines(
        embed.get("provider", {}).get("name"),
        linked(author.get("name"), author.get("url")),
        linked(embed.get("title"), embed.get("url")),
        embed.get("description"),
        *(f"{field['name']}: {field['value']}" for field in embed.get("fields", ())),
        *(
            tagged(kind.title(), embed[kind].get("description"), embed[kind].get("url"))
            for kind in ("image", "video")
            if kind in embed
        ),
        embed.get("footer", {}).get("text"),
        embed.get("timestamp"),
    )


def _parts(component: Any) -> Iterator[Any]:
    """A component and all that it holds, in the order in which they are shown."""
    yield component
    for child in getattr(component, "children", None) or getattr(component, "items", ()):
        yield from _parts(child)
    if accessory := getattr(component, "accessory", None):
        yield accessory


def _component(part: Any) -> str:
    match part:
        case discord.TextDisplay():
            return part.content
        case discord.Button():
            return tagged("Button", linked(part.label or str(part.emoji or ""), part.url))
        case discord.SelectMenu():
            options = (linked(option.label, option.description) for option in part.options)
            return tagged("Menu", part.placeholder, " / ".join(options))
        case discord.ThumbnailComponent() | discord.MediaGalleryItem():
            return tagged("Image", part.description, part.media.url)
        case discord.FileComponent():
            return tagged("File", part.name or part.media.url)
    return ""
