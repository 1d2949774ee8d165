"""The `shell` and `processes` tools.

`tool` decides what a call may do, `jobs` turns that into a sandbox's mounts and variables, and
`command` runs it. The sandboxes themselves are in `sayso.adapters.tools.sandbox`.
"""

from sayso.adapters.tools.shell.tool import Shell

__all__ = ["Shell"]
