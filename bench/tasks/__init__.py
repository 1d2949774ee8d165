"""Everyday tasks for a real model, each judged by its effect. See docs/models.md.

`catalog` lists the tasks, and `judging` has the types and helpers for their checks. `runner` gives
one task to the gateway that `gateway` starts, with `folders` for its files and `approver` for its
approval requests. `report` prints the results.
"""
