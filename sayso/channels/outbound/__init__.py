"""From the outbox to a chat. `courier` chooses what goes when, and `screen` shows it."""
