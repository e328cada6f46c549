"""Types of values on the operator tools' command lines."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable


def whole_number(low: int, high: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        whole = re.fullmatch(r"\d{1,12}|\d{1,3}([,_]\d{3}){1,3}", text.strip())
        if whole and low <= (value := int(re.sub("[,_]", "", text))) <= high:
            return value
        raise argparse.ArgumentTypeError(f"expected a whole number from {low:,} to {high:,}")

    return number


def seconds(text: str) -> float:
    if re.fullmatch(r"\d{1,5}(\.\d+)?", text.strip()) and 0 < float(text) <= 86400:
        return float(text)
    raise argparse.ArgumentTypeError("expected a number of seconds above 0, and at most 86,400")
