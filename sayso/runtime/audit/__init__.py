"""The audit log: a hash chain that records who asked for, approved and did what."""
