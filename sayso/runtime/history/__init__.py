"""A session's stored history: its ledger, its files and its export."""
