"""Administration and upkeep: agents, people, tokens, deadlines, retention, erasure and restores."""
