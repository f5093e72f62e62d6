"""Operations the size of one fusion: their protocol, and their plain-torch form."""
