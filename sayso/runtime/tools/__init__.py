"""The parts that all tools share: base classes, the toolbox, on-demand loading and call repair.

The tools themselves are in `sayso.adapters`, `execution` and `schedules`.
"""
