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
    """Runs of lines that each end with one that starts with any of `last`, and then the rest."""
    record = []
    for line in lines:
        record.append(line)
        if line.startswith(last):
            yield record
            record = []
    yield record


def fixed_point_numbers(line: str) -> list[float]:
    """Up to the first word that is none, such as the asterisks of an overflow. Fortran lets wide numbers touch."""
    numbers: list[float] = []
    for word in line.split():
        try:
            numbers.append(float(word))
        except ValueError:
            # Those that touch have as many decimals as each other.
            number = rf"-?\d*\.\d{{{len(word.partition('*')[0].rpartition('.')[2])}}}"
            touching = found(rf"\A((?:{number})+)", word)
            numbers += map(float, re.findall(number, touching))
            if touching != word:
                break
    return numbers


def with_plain_exponents(text: str) -> str:
    """Fortran also writes an exponent with D."""
    return re.sub(r"(?<=[\d.])[dD](?=[-+]?\d+(?![\w.]))", "E", text)


def found(pattern: str, text: str, default: str = "") -> str:
    """The first group of the first match, in any case and on any line."""
    match = re.search(pattern, text, re.IGNORECASE | re.MULTILINE)
    return match[1] if match else default
