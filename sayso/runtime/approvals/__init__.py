"""The guard, and the cards, voters and grants of a request for approval."""
