"""The table of precisions. It drives the CPU emulation and the Triton dot helper alike."""

from dataclasses import dataclass

from tripet.errors import InputError

K_BLOCK = 64
"""The number of a product's terms that one Tensor Core sum covers, and that have one FP16 scale."""

FP16_TOP_EXPONENT = 14
"""A block's largest value is scaled into [2^14, 2^15), just under FP16's limit."""


@dataclass(frozen=True)
class Precision:
    """How products are formed: each operand is split into `parts` numbers of `part_format`.

    The product of parts i and j lies on band i + j. The first `bands` bands are summed, smallest first.
    """

    name: str
    part_format: str
    parts: int = 1
    bands: int = 1
    part_ratio: float = 1.0
    """Each part is stored this much larger than the one before, so that small parts do not underflow."""

    @property
    def is_native(self) -> bool:
        return self.part_format in ("fp64", "fp32")

    @property
    def part_bytes(self) -> int:
        return 2 if self.part_format in ("fp16", "bf16") else 4

    @property
    def terms(self) -> tuple[tuple[int, int], ...]:
        """The pairs of parts that are multiplied, in the order of summation."""
        pairs = [(i, j) for i in range(self.parts) for j in range(self.parts) if i + j < self.bands]
        return tuple(sorted(pairs, key=sum, reverse=True))


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp64", "fp64"),
        Precision("fp32", "fp32"),
        Precision("fp16x3", "fp16", parts=2, bands=2),
        Precision("tf32x3", "tf32", parts=2, bands=2, part_ratio=2.0**11),
        Precision("bf16x9", "bf16", parts=3, bands=5, part_ratio=2.0**8),
        Precision("tf32", "tf32"),
    )
}
PRECISION_NAMES = ("auto", *PRECISIONS)


def named_precision(name: str) -> Precision:
    if name not in PRECISIONS:
        raise InputError(f"unknown precision {name!r}; choose from {', '.join(PRECISION_NAMES)}")
    return PRECISIONS[name]
