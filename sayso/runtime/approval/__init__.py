"""Whether a call may run: the guard, the question put to people, and their votes."""
