"""Streams a table to the client as a CSV file."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Sequence

from quart import Response

from sayso.runtime.core import clock, spreadsheet
from sayso.runtime.core.spreadsheet import Cell
from sayso.runtime.core.values import iso_time


class CsvFile(Response):
    """A response that is a CSV file."""


def download(
    name: str, columns: Sequence[str], pages: AsyncIterable[Sequence[Sequence[Cell]]]
) -> CsvFile:
    """Send each page of rows as it is read. If reading fails, the download breaks off."""

    async def body() -> AsyncIterator[bytes]:
        yield spreadsheet.BYTE_ORDER_MARK + spreadsheet.lines([columns])
        async for rows in pages:
            yield await asyncio.to_thread(spreadsheet.lines, rows)

    filename = f"sayso-{name}-{iso_time(clock.now())[:10]}.csv"
    headers = {"Content-Disposition": f'attachment; filename="{filename}"'}
    response = CsvFile(body(), content_type="text/csv; charset=utf-8", headers=headers)
    response.timeout = None  # A large file may take more than a minute.
    return response
