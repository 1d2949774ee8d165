"""A session's stored history: reading its ledger, tracking its files, and exporting it."""
