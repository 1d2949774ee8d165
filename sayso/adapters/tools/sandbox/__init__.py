"""Confinement for shell commands.

`base` defines the interface. There are two back ends: `bubblewrap`, and `nono` for machines where
bubblewrap does not work. `selftest` picks the first back end that really confines a command. This
file imports nothing, because `supervisor` starts as a separate process for each command.
"""
