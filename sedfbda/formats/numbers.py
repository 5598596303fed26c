"""Numbers as people write them: with either decimal mark, with thousands marks, or as clock times."""

import re
import unicodedata
from collections.abc import Collection, Iterable

_PLAIN = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?")
_GROUPED = re.compile(r"\d{1,3}((,\d{3})+\.|(\.\d{3})+,|([ ']\d{3})+[.,]?)\d*")
_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]?\d(?:[.,]\d*)?)")
_EITHER_WAY = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")  # 3,600 is 3.6 or 3600


def parse_number(text: str) -> float | None:
    """The value, or None if it is no number. Clock times, `h:mm:ss` or `mm:ss`, come in seconds."""
    text = text if text.isascii() else unicodedata.normalize("NFKC", text)
    if _PLAIN.fullmatch(text):
        return float(text.replace(",", "."))
    if _GROUPED.fullmatch(text):
        return float(re.sub(r"[^\d.,]|[.,](?=.*[.,])", "", text).replace(",", "."))
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in clock.groups())
        return round(3600 * hours + 60 * minutes + seconds, 9)
    return None


def is_number(text: str) -> bool:
    return parse_number(text) is not None


def undecided_mark(text: str) -> str | None:
    """The mark in a number that could set off decimals or thousands, going by that number alone."""
    return text[-4] if _EITHER_WAY.fullmatch(text) else None


def doubtful_marks(cells: Iterable[str], times: Collection[str], separator: str) -> set[str]:
    """The marks that may set off thousands in a table with these `cells`, of which some are `times`."""
    decimal_marks = {
        last_mark[1]
        for cell in cells
        if (last_mark := re.search(r"([.,])\d+$", cell)) and not undecided_mark(cell) and is_number(cell)
    }
    if decimal_marks:
        return {"."} if decimal_marks == {","} else {","}
    whole = [cell for cell in times if cell.isdigit()]
    padded = [cell.endswith("0") for cell in times if undecided_mark(cell)]
    if any(padded) and any(len(cell) == 3 for cell in whole):  # whoever writes 600 would write 3.6, and not 3.600
        return {".", ","}
    return {","} if separator != ";" and (whole or all(padded)) else set()
