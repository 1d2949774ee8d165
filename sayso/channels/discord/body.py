"""Extract a Discord message's text and files, keeping the sender's own apart from the rest."""

from collections.abc import Iterator
from typing import Any

import discord
from yarl import URL

from sayso.channels import quotes
from sayso.channels.files import attachment
from sayso.channels.port import Quote
from sayso.channels.quotes import describe_content, describe_link, lines
from sayso.runtime.core.values import Json

# An embed may name a picture on any host. Only Discord's own copy of it is fetched.
MEDIA_HOSTS = (".discordapp.net", ".discordapp.com")

AnyMessage = discord.Message | discord.MessageSnapshot


def read(message: discord.Message) -> tuple[str, tuple[Json, ...], tuple[Quote, ...]]:
    """Return the sender's own text, the sender's files, and quotes of whatever others wrote."""
    text, key, shared = _own_text(message), str(message.id), []
    if poll := message.poll:
        answers = ((answer.text, answer.vote_count) for answer in poll.answers)
        text = lines(text, quotes.poll(poll.question, answers))
    if any(rest := _supplied_content(message)):
        shared.append(Quote(key, "Shown in the message", *rest))
    # Discord does not say who wrote a forwarded message.
    for snapshot in message.message_snapshots:
        words, pictures = _supplied_content(snapshot)
        words, files = lines(_own_text(snapshot), words), _files(snapshot, message) + pictures
        words = words or ("" if files else "[Nothing that a bot can see]")
        shared.append(Quote(key, quotes.forwarded_from(None), words, files))
    return text, _files(message, message), tuple(shared)


def components(source: AnyMessage) -> list[Any]:
    return getattr(source, "components", [])  # The library leaves it unset if Discord omits it.


def _own_text(source: AnyMessage) -> str:
    described = (file for file in source.attachments if file.description)
    return lines(
        source.content, *(describe_content(file.filename, file.description) for file in described)
    )


def _files(source: AnyMessage, message: discord.Message) -> tuple[Json, ...]:
    # Used to renew `ref` when it expires.
    origin = {"origin": [str(message.channel.id), str(message.id)]}
    found = [
        attachment(
            file.filename, file.url, file.size, file.content_type, voice=file.is_voice_message()
        )
        | origin
        for file in source.attachments
    ]
    found += [
        attachment(f"{sticker.name}.{sticker.format.file_extension}", sticker.url, None, None)
        for sticker in source.stickers
        if sticker.format is not discord.StickerFormatType.lottie
    ]
    return tuple(found)


def _supplied_content(source: AnyMessage) -> tuple[str, tuple[Json, ...]]:
    """The text and media of embeds, components and stickers, none of which the sender typed."""
    embeds: list[Any] = [] if source.flags.suppress_embeds else [e.to_dict() for e in source.embeds]
    parts = [part for component in components(source) for part in _parts(component)]
    text = lines(
        *map(_embed, embeds),
        *map(_component, parts),
        *(describe_content("Sticker", sticker.name) for sticker in source.stickers),
    )
    addresses = [embed.get("image", {}).get("proxy_url") for embed in embeds]
    addresses += [
        part.media.proxy_url or part.media.url for part in parts if hasattr(part, "media")
    ]
    known = {URL(file.url).path for file in source.attachments}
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
        describe_link(author.get("name"), author.get("url")),
        describe_link(embed.get("title"), embed.get("url")),
        embed.get("description"),
        *(f"{field['name']}: {field['value']}" for field in embed.get("fields", ())),
        *(
            describe_content(kind.title(), embed[kind].get("description"), embed[kind].get("url"))
            for kind in ("image", "video")
            if kind in embed
        ),
        embed.get("footer", {}).get("text"),
        embed.get("timestamp"),
    )


def _parts(component: Any) -> Iterator[Any]:
    """Yield a component and its descendants, in display order."""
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
            return describe_content(
                "Button", describe_link(part.label or str(part.emoji or ""), part.url)
            )
        case discord.SelectMenu():
            options = (describe_link(option.label, option.description) for option in part.options)
            return describe_content("Menu", part.placeholder, " / ".join(options))
        case discord.ThumbnailComponent() | discord.MediaGalleryItem():
            return describe_content("Image", part.description, part.media.url)
        case discord.FileComponent():
            return describe_content("File", part.name or part.media.url)
    return ""
