"""Who may take part, and what they may spend."""
