"""Chat platforms: thin adapters around one shared way in (intake) and out (courier)."""
