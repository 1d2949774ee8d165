"""People: who they are, what they may use, and what the agent remembers about them."""
