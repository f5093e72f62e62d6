"""Tell what a run wrote after its last save from what someone else added, so that resuming cuts only the first."""

import math
import re
from collections.abc import Iterable
from itertools import islice

# The order of fields, and rows without padding, as `format_frame` writes them.
_HEADER = re.compile(rb' pbc="[TF ]+" energy=\S+ (?:step|source_index)=(\d+)\s')
_ROW = re.compile(rb"[A-Z][a-z]*(?: \S+){6,}\n")


def continues_frames(lines: Iterable[bytes], first: int, stride: float = math.inf) -> bool:
    """Whether the frames are ours, and their steps or indices rise from `first` by at most `stride`.

    The last frame may be torn.
    """
    lines, last = (line for line in lines if line.endswith(b"\n")), first - 1
    for count in lines:
        if not count[:-1].isdigit():
            return False
        if (header := next(lines, None)) is None:
            break
        if not (match := _HEADER.search(header)) or not last < int(match[1]) <= last + 1 + stride:
            return False
        if not all(map(_ROW.fullmatch, islice(lines, int(count)))):
            return False
        last = int(match[1])
    return True
