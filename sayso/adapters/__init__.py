"""What the runtime's ports plug into: the store, the queue, models and tools."""
