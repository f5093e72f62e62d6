"""Round sizes up to a few capacities, so that many systems use one CUDA graph and one choice of tiles."""


def round_up(count: int, rungs: int) -> int:
    """Round `count` up, to one of `rungs` evenly spaced values between each power of two and the next."""
    rung = max(1, (1 << count.bit_length()) // (2 * rungs))
    return -(-count // rung) * rung


def atom_capacity(atoms: int) -> int:
    """Spare atoms cost memory, and each capacity costs a capture, so large systems are rounded up more finely."""
    return max(16, round_up(atoms, 2 if atoms <= 2048 else 16))


def structure_capacity(structures: int) -> int:
    """Round up to a power of four, since empty structures cost next to nothing."""
    return 4 ** -(-(structures - 1).bit_length() // 2)
