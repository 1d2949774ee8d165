"""What the engine needs from outside. Adapters implement these."""
