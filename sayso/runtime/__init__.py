"""The engine of Sayso: it stores messages as runs, executes them, and records every action.

This package imports no SDK and no other part of Sayso. Databases, models and tools plug in through
`ports`. Start reading at `engine.py`, or with "The path of one message" in docs/architecture.md,
which also lists the layers.
"""
