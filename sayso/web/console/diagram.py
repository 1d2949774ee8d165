"""Where a graph's nodes and arrows go: one column, skips ahead on its right, loops on its left."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

from sayso.runtime.execution.graphs.graph import END, Graph

WIDTH, HEIGHT, STEP = 170, 30, 52  # Of a node, and from one to the next.
LANE, CORNER = 13, 7


@dataclass(frozen=True, slots=True)
class Diagram:
    box: str  # The SVG's `viewBox`.
    width: int
    nodes: dict[str, int]  # Each one's top.
    arrows: dict[str, dict[str, str]]  # From, to, and the path.


@cache
def of(graph: Graph[Any]) -> Diagram:
    order = {name: number for number, name in enumerate((*graph.nodes, END))}
    arrows: dict[str, dict[str, str]] = {name: {} for name in order}
    # Those that come to a node on one side share a lane, so lines join only if their goal is one.
    joining = defaultdict[tuple[str, int], list[str]](list)
    for name in graph.nodes:
        for to in graph.successors[name]:
            first, last = order[name], order[to]
            if last == first + 1:
                arrows[name][to] = f"M{WIDTH / 2} {first * STEP + HEIGHT}V{last * STEP}"
            else:
                joining[to, 1 if last > first else -1].append(name)

    def passed(way: tuple[str, int]) -> set[int]:
        ends = [order[name] for name in (way[0], *joining[way])]
        return set(range(min(ends), max(ends) + 1))

    lanes: dict[int, list[set[int]]] = {1: [], -1: []}  # On each side, the rows that each passes.
    for to, side in sorted(joining, key=lambda way: len(passed(way))):
        lane = _free_lane(lanes[side], passed((to, side)))
        for name in joining[to, side]:
            arrows[name][to] = _around(order[name], order[to], side, lane)
    left, right = (LANE * (len(lanes[side]) + 2) for side in (-1, 1))
    width, height = left + WIDTH + right, (len(order) - 1) * STEP + HEIGHT + 4
    tops = {name: number * STEP for name, number in order.items()}
    return Diagram(f"{-left} -2 {width} {height}", width, tops, arrows)


def _free_lane(lanes: list[set[int]], passed: set[int]) -> int:
    free = next((n for n, taken in enumerate(lanes) if taken.isdisjoint(passed)), len(lanes))
    if free == len(lanes):
        lanes.append(set())
    lanes[free] |= passed
    return free


def _around(first: int, last: int, side: int, lane: int) -> str:
    """It leaves from the half of a node that faces its goal, and arrives at the other half."""
    edge = WIDTH if side > 0 else 0
    out, turn = edge + side * LANE * (lane + 2), side * CORNER
    start, goal = first * STEP + HEIGHT / 2 + turn, last * STEP + HEIGHT / 2 - turn
    if first == last:
        start, goal = goal, start
    return (
        f"M{edge} {start}H{out - turn}Q{out} {start} {out} {start + turn}"
        f"V{goal - turn}Q{out} {goal} {out - turn} {goal}H{edge}"
    )
