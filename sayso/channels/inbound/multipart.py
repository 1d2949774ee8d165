"""What a person sent as one thing, and a platform delivered as several messages, is one turn.

Each piece gets a receipt of its own, so a redelivery may group them differently and still lose or
repeat none.
"""

from collections.abc import Sequence
from dataclasses import replace

from sayso.channels.port import Incoming
from sayso.runtime.core.records import IdempotencyKey
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs.submissions import receipt_key
from sayso.runtime.unit_of_work import UnitOfWork

COMMENT_SECONDS = 2  # An app sends a forward and its comment as two messages, at most this apart.


def join(pieces: Sequence[Incoming]) -> Incoming:
    pieces = list({piece.id: piece for piece in pieces}.values())  # One may have come twice.
    if len(pieces) == 1:
        return pieces[0]
    return replace(
        next(filter(_has_own_content, pieces), pieces[0]),
        text="\n".join(piece.text for piece in pieces if piece.text),
        files=tuple(file for piece in pieces for file in piece.files),
        shared=tuple(quote for piece in pieces for quote in piece.shared),
        forwards=any(piece.forwards for piece in pieces),
        addressed=any(piece.addressed for piece in pieces),
        pieces=tuple(pieces),
        fault=next((piece.fault for piece in pieces if piece.fault), None),
    )


def _has_own_content(piece: Incoming) -> bool:
    return bool(piece.text or piece.files)


def unseen(whole: Incoming, tx: Tx) -> Incoming:
    """Without the pieces that are stored already. If all are, it is a plain redelivery."""
    new = [p for p in whole.pieces if not tx.inbox.count(key=receipt_key(p.address, p.id))]
    return replace(join(new), addressed=whole.addressed) if new else whole


def note(work: UnitOfWork, whole: Incoming) -> None:
    first = work.tx.inbox.get(key=receipt_key(whole.address, whole.id)) if whole.pieces else None
    spoken = list(filter(_has_own_content, whole.pieces))
    for piece in whole.pieces:
        work.first_sight(key := receipt_key(piece.address, piece.id))
        # The only comment among forwards can be edited like any message.
        if first and spoken != [piece] and not work.tx.inbox.count(key=f"{key}/piece"):
            work.tx.inbox.add(replace(first, key=f"{key}/piece"))


def receipt_of_whole(tx: Tx, piece: Incoming) -> IdempotencyKey | None:
    """If this message was one of several pieces, a receipt that names the run of them all."""
    return tx.inbox.get(key=f"{receipt_key(piece.address, piece.id)}/piece")
