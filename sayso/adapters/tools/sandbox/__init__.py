"""Confinement for shell commands.

`base` says what a sandbox is. There are two back ends: `bubblewrap`, and `nono` for machines
where bubblewrap does not work. `selftest` picks the first back end that really confines a command.

This file imports nothing, because `supervisor` starts as a process of its own for each command.
"""
