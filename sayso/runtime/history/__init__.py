"""What a session has said, and what a model is shown of it."""
