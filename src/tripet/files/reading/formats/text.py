"""What the readers of text formats share."""

import io
import re
from collections.abc import Iterable, Iterator
from typing import IO

from ase.io.formats import open_with_compression

CONVERT = "convert it to extended XYZ, for example with `ase convert FILE new.xyz`, and check the elements and the cell"


def open_text(name: str) -> IO[str]:
    return io.TextIOWrapper(open_with_compression(name, "rb"), encoding="utf-8-sig", errors="backslashreplace")


def read_text(name: str) -> str:
    with open_text(name) as file:
        return file.read()


def split_after(lines: Iterable[str], *last: str) -> Iterator[list[str]]:
    """Group the lines, ending a group after each line that starts with any of `last`. The final group may be empty."""
    record = []
    for line in lines:
        record.append(line)
        if line.startswith(last):
            yield record
            record = []
    yield record


def fixed_point_numbers(line: str) -> list[float]:
    """Read a line's numbers up to the first other word, such as the asterisks of an overflow in Fortran's output."""
    numbers: list[float] = []
    for word in line.split():
        try:
            numbers.append(float(word))
        except ValueError:
            # Wide numbers may touch, as in 1.50-2.25. They are split by assuming that all have the same decimals.
            number = rf"-?\d*\.\d{{{len(word.partition('*')[0].rpartition('.')[2])}}}"
            touching = extract(rf"\A((?:{number})+)", word)
            numbers += map(float, re.findall(number, touching))
            if touching != word:
                break
    return numbers


def with_plain_exponents(text: str) -> str:
    """Rewrite Fortran's exponents, as in 1.5D-3, with E."""
    return re.sub(r"(?<=[\d.])[dD](?=[-+]?\d+(?![\w.]))", "E", text)


def extract(pattern: str, text: str, default: str = "") -> str:
    """The first group of the first match, ignoring case. In the pattern, ^ and $ match at every line."""
    match = re.search(pattern, text, re.IGNORECASE | re.MULTILINE)
    return match[1] if match else default
