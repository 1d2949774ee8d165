"""Tells a chart or a diagram on a PDF page from the rules and shading of ordinary pages."""

import ctypes
from collections import defaultdict
from typing import Any

from pypdfium2 import raw

from sayso.adapters.documents.phrases import Box

SMALLEST = 40  # In points. A smaller shape is taken for an icon.
MAX_SEGMENTS = 300


def has_drawing(paths: list[Any], boxes: list[Box]) -> bool:
    """`boxes` are the bounds of `paths`."""
    return _has_bars(boxes) or any(
        min(box.right - box.left, box.top - box.bottom) > SMALLEST and _is_slanted(path)
        for path, box in zip(paths, boxes, strict=True)
    )


def _has_bars(boxes: list[Box]) -> bool:
    """Whether boxes of one thickness stand on one axis and have at least three lengths."""
    lengths = defaultdict(set)
    for box in boxes:
        width, height = round(box.right - box.left), round(box.top - box.bottom)
        if min(width, height) > 3:
            lengths["upright", round(box.bottom), width].add(height)
            lengths["level", round(box.left), height].add(width)
    return any(len(found) >= 3 for found in lengths.values())


def _is_slanted(path: Any) -> bool:
    """Whether it runs diagonally for longer than the rounded corners of a box do."""
    x, y, slant = ctypes.c_float(), ctypes.c_float(), 0.0
    xs: list[float] = []
    ys: list[float] = []
    for index in range(min(raw.FPDFPath_CountSegments(path), MAX_SEGMENTS)):
        raw.FPDFPathSegment_GetPoint(segment := raw.FPDFPath_GetPathSegment(path, index), x, y)
        if xs and raw.FPDFPathSegment_GetType(segment) != raw.FPDF_SEGMENT_MOVETO:
            slant += min(abs(x.value - xs[-1]), abs(y.value - ys[-1]))
        xs.append(x.value)
        ys.append(y.value)
    return bool(xs) and slant > 0.4 * min(max(xs) - min(xs), max(ys) - min(ys))
