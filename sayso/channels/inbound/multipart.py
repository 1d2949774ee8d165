"""Joins messages that a person sent as one, such as an album, into one turn.

The platform delivers them as separate messages, called pieces here. Each piece is recorded in the
inbox by itself, so a redelivery may group the pieces differently without losing or repeating any.
"""

from collections.abc import Sequence
from dataclasses import replace

from sayso.channels.port import Incoming
from sayso.runtime.chats import inbox
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork

COMMENT_SECONDS = 2  # An app sends a forward and its comment as two messages, at most this apart.


def join(pieces: Sequence[Incoming]) -> Incoming:
    pieces = list({piece.id: piece for piece in pieces}.values())  # A piece may have come twice.
    if len(pieces) == 1:
        return pieces[0]
    return replace(
        next(filter(_has_own_content, pieces), pieces[0]),
        text="\n".join(piece.text for piece in pieces if piece.text),
        files=tuple(file for piece in pieces for file in piece.files),
        shared=tuple(quote for piece in pieces for quote in piece.shared),
        forwards=any(piece.forwards for piece in pieces),
        addressed=any(piece.addressed for piece in pieces),
        unmentioned=all(piece.unmentioned for piece in pieces if piece.addressed),
        pieces=tuple(pieces),
        fault=next((piece.fault for piece in pieces if piece.fault), None),
    )


def _has_own_content(piece: Incoming) -> bool:
    return bool(piece.text or piece.files)


def without_seen_pieces(tx: Tx, joined: Incoming) -> Incoming:
    """Drop the pieces that are stored already. If all are, the message is a plain redelivery."""
    new = [piece for piece in joined.pieces if not inbox.has_seen(tx, piece.address, piece.id)]
    return replace(join(new), addressed=joined.addressed) if new else joined


def record_pieces(work: UnitOfWork, joined: Incoming) -> None:
    # If only one piece has content, such as the comment among forwards, it can still be edited.
    with_content = [piece.id for piece in joined.pieces if _has_own_content(piece)]
    editable_id = with_content[0] if len(with_content) == 1 else None
    piece_ids = [piece.id for piece in joined.pieces]
    inbox.record_pieces(work, joined.address, joined.id, piece_ids, editable_id=editable_id)
