"""Administration and upkeep.

The commands here manage agents, people, tokens and the default model, and erase a person. The
background tasks handle deadlines, retention and clock jumps. Two modules make a restore safe.
"""
