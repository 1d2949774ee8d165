"""Snapshots of workspaces, private copies, and the changes that are applied or undone.

From the bottom up:

- `objects` stores file contents, `listing` scans a folder, and `git` runs git safely.
- `merge` plans changes against a folder's present state, and `writer` writes them all or nothing.
- `store` keeps one folder's latest listing and the history of what each run changed.
- `copies` makes and updates private copies, and `commits` takes the commits out of one.
- `proposals` stores the changes that a person is asked about, and carries them out.
- `service` is the engine's port, and `tools` are the tools.

Git never looks at a copy, because an agent can write the copy's git settings, and those can name
programs. Sayso scans and writes files itself, without following links.
"""
