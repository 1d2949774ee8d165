"""This process's live state: its workers, its channels and its live events."""
