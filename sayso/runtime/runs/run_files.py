"""A run's attachments come either with its own message or with a later steering instruction."""

from sayso.runtime.core.records import Run
from sayso.runtime.core.values import Json

STEERED = "steered"  # The key that marks an attachment that came with a steering instruction.


def own_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED not in file]


def steered_files(run: Run) -> list[Json]:
    return [file for file in run.attachments if STEERED in file]
