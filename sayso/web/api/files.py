"""Routes to download a run's files: those that the agent sent, and the message's attachments."""

import asyncio
from urllib.parse import quote

from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.safe_text import reveal_hidden
from sayso.runtime.queries import lookup
from sayso.web.auth import read_as_caller
from sayso.web.http import PICTURES, Download, engine
from sayso.web.router import Routes

routes = Routes("files", "/api/v1/runs/<run_id>")


@routes.get("/files/<int:number>")
async def sent_file(run_id: str, number: int) -> Download:
    """Download a file that the run sent."""
    run, _ = await read_as_caller(lookup.run_and_session, run_id)
    if number >= len(files := run.files):
        raise NotFound("There is no such file.")
    return await _download(files[number].key, files[number].name, files[number].media_type)


@routes.get("/attachments/<int:number>")
async def attachment(run_id: str, number: int) -> Download:
    """Download a file that came with the run's message."""
    run, _ = await read_as_caller(lookup.run_and_session, run_id)
    if number >= len(run.attachments) or "key" not in (record := run.attachments[number]):
        raise NotFound("There is no such file.")
    return await _download(record["key"], record["name"], record.get("mediaType"))


async def _download(key: str, name: str, media_type: str | None) -> Download:
    """Send a file. It is untrusted, so a browser must not treat it as a page, script or style."""
    try:
        data = await asyncio.to_thread((engine().config.workspaces.root / key).read_bytes)
    except FileNotFoundError:
        raise NotFound("That file is no longer kept.") from None
    filename = quote(reveal_hidden(" ".join(name.split())), safe="")
    headers = {
        "Content-Type": media_type if media_type in PICTURES else "application/octet-stream",
        "Content-Disposition": f"attachment; filename*=UTF-8''{filename}",
        "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
        "Cross-Origin-Resource-Policy": "same-origin",
    }
    response = Download(data, headers=headers)
    response.timeout = None  # A download over a slow connection may take more than a minute.
    return response
