"""Sizes in bytes, as people write and read them."""

from __future__ import annotations

import re
import reprlib
from numbers import Real

from nybble.errors import OptionError

_PREFIXES = "kMGT"
_SIZE = re.compile(r"(\d{0,20})(?:\.(\d{0,20}))?\s*(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_bytes(value: int | str, option: str) -> int:
    """A number of bytes, or text such as "3.5GB" (powers of 1000) or "512 MiB" (of 1024).

    Raises OptionError, naming `option`, for anything else.
    """
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip())
        if match and (match[1] or match[2]):
            whole, fraction, prefix, binary = match.groups("")
            power = _PREFIXES.lower().index(prefix.lower()) + 1 if prefix else 0
            unit = (1024 if binary else 1000) ** power
            if prefix or not fraction:
                return int(int(whole + fraction) * unit // 10 ** len(fraction))
    elif _is_whole_number(value):
        return int(value)
    raise OptionError(
        f'{option} must be a number of bytes or a size such as "3.5GB" or "512MiB", '
        f"not {reprlib.repr(value)}."
    )


def format_bytes(n_bytes: int) -> str:
    """Three significant digits in powers of 1000, which `parse_bytes` reads back."""
    amount, prefix = float(n_bytes), ""
    for larger in _PREFIXES:
        if amount < 999.5:
            break
        amount, prefix = amount / 1000, larger
    return f"{float(f'{amount:.3g}'):.10g} {prefix}B"


def _is_whole_number(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, Real):
        return False
    return not value < 0 and value % 1 == 0
