"""The rules and helpers for approving tool calls.

`guard` decides whether a call needs approval. `voters`, `cards` and `notices` say who may decide,
what they see and where. `grants` and `pins` say how long an approval stays valid. The votes
themselves are handled in `runs.decisions`.
"""
