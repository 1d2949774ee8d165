"""Converts an MCP result into text and pictures for the model, and files in the workspace."""

import asyncio
import base64
import hashlib
import json
import mimetypes
from pathlib import Path

import filetype  # type: ignore[import-untyped]
import mcp_types as types

from sayso.adapters import workspace
from sayso.runtime.core.values import File
from sayso.runtime.ports.tool import Result, ToolContext

MAX_FILES, MAX_IMAGES = 20, 5


async def convert(server: str, result: types.CallToolResult, context: ToolContext) -> Result:
    lines, files = [], 0
    images: list[File] = []
    for block in result.content:
        if not (encoded := _binary_content(block)):
            lines.append(_text(block))
        elif (files := files + 1) <= MAX_FILES:
            lines.append(await _save_and_describe(server, *encoded, context, images))
    if files > MAX_FILES:
        lines.append(f"[{files - MAX_FILES} more files were left out.]")
    if (data := result.structured_content) is not None and not _is_repeated(data, lines):
        lines.append(json.dumps(data, ensure_ascii=False))
    return Result("\n".join(filter(None, lines)) or "The call gave no output.", tuple(images))


def _is_repeated(data: object, texts: list[str]) -> bool:
    """Whether the structured content only repeats the text, perhaps under the key `result`."""
    values: list[object] = []
    for text in texts:
        try:
            values.append(json.loads(text))
        except (ValueError, RecursionError):
            values.append(text)
    same = [*values, *texts, values, texts]
    return bool(texts) and (data in same or data in [{"result": value} for value in same])


def _binary_content(block: types.ContentBlock) -> tuple[str, str | None] | None:
    match block:
        case types.ImageContent() | types.AudioContent():
            return block.data, block.mime_type
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.blob, resource.mime_type
    return None


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.ResourceLink():
            return f"[Link: {block.name}, {block.uri}] {block.description or ''}".rstrip()
    return ""


async def _save_and_describe(
    server: str, encoded: str, label: str | None, context: ToolContext, images: list[File]
) -> str:
    try:
        data, name, kind = await asyncio.to_thread(_save, server, encoded, label, context.workspace)
        if kind.startswith("image/") and len(images) < MAX_IMAGES:
            images.append(await asyncio.to_thread(context.keep, name, data, kind))
    except ValueError:
        return "[A file came that is not valid base64.]"
    except OSError as error:
        return f"[A file came that could not be saved: {error.strerror}.]"
    return f"[Saved in the workspace as {name}: {kind}, {len(data):,} bytes.]"


def _save(server: str, encoded: str, label: str | None, folder: Path) -> tuple[bytes, str, str]:
    """Save a file in the workspace, and return its bytes, path and media type.

    The name is made from a hash of the content, so that no text from the server becomes a path.
    """
    data = base64.b64decode(encoded)
    kind = filetype.guess_mime(data) or label or "application/octet-stream"
    name = f"{server}-{hashlib.sha256(data).hexdigest()[:10]}"
    name += mimetypes.guess_extension(kind) or f".{filetype.guess_extension(data) or 'bin'}"
    return data, str(workspace.add(folder, Path(name), data)), kind
