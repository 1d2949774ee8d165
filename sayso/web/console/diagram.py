"""Lays out the SVG diagram of an agent graph.

The nodes are in one column. Arrows that skip ahead run on its right, and loops on its left. Each
such arrow runs along a vertical track.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

from sayso.runtime.execution.graphs.graph import END, Graph

WIDTH, HEIGHT, STEP = 170, 30, 52  # A node's size, and the distance between nodes' tops.
TRACK, CORNER = 13, 7  # The distance between tracks, and the radius of an arrow's corners.


@dataclass(frozen=True, slots=True)
class Diagram:
    box: str  # The SVG's `viewBox`.
    width: int
    nodes: dict[str, int]  # The y coordinate of each node's top.
    arrows: dict[str, dict[str, str]]  # Each arrow's SVG path, by its source and then its target.


@cache
def layout(graph: Graph[Any]) -> Diagram:
    order = {name: number for number, name in enumerate((*graph.nodes, END))}
    arrows: dict[str, dict[str, str]] = {name: {} for name in order}
    # Arrows to one node from one side (1 is right, -1 is left) share a track, so lines merge only
    # if they have the same target.
    joining = defaultdict[tuple[str, int], list[str]](list)
    for name in graph.nodes:
        for to in graph.successors[name]:
            first, last = order[name], order[to]
            if last == first + 1:
                arrows[name][to] = f"M{WIDTH / 2} {first * STEP + HEIGHT}V{last * STEP}"
            else:
                joining[to, 1 if last > first else -1].append(name)

    def rows_passed(group: tuple[str, int]) -> set[int]:
        ends = [order[name] for name in (group[0], *joining[group])]
        return set(range(min(ends), max(ends) + 1))

    # For each side, the rows that each of its tracks passes.
    tracks: dict[int, list[set[int]]] = {1: [], -1: []}
    for to, side in sorted(joining, key=lambda group: len(rows_passed(group))):
        track = _claim_track(tracks[side], rows_passed((to, side)))
        for name in joining[to, side]:
            arrows[name][to] = _side_arrow(order[name], order[to], side, track)
    left, right = (TRACK * (len(tracks[side]) + 2) for side in (-1, 1))
    width, height = left + WIDTH + right, (len(order) - 1) * STEP + HEIGHT + 4
    tops = {name: number * STEP for name, number in order.items()}
    return Diagram(f"{-left} -2 {width} {height}", width, tops, arrows)


def _claim_track(tracks: list[set[int]], rows_passed: set[int]) -> int:
    """Mark these rows as taken on the innermost track where they are free, and return its index."""
    free = next((n for n, taken in enumerate(tracks) if taken.isdisjoint(rows_passed)), len(tracks))
    if free == len(tracks):
        tracks.append(set())
    tracks[free] |= rows_passed
    return free


def _side_arrow(first: int, last: int, side: int, track: int) -> str:
    """Return the SVG path of an arrow along a track, from row `first` to row `last`.

    It leaves from the half of its node that is nearer the target, and arrives likewise.
    """
    edge = WIDTH if side > 0 else 0
    out, turn = edge + side * TRACK * (track + 2), side * CORNER
    start, end = first * STEP + HEIGHT / 2 + turn, last * STEP + HEIGHT / 2 - turn
    if first == last:
        start, end = end, start
    return (
        f"M{edge} {start}H{out - turn}Q{out} {start} {out} {start + turn}"
        f"V{end - turn}Q{out} {end} {out - turn} {end}H{edge}"
    )
