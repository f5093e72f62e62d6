"""Matrix products of split operands, and their epilogues."""
