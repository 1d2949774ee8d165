"""What clients see of the engine, live and stored."""
