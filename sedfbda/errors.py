"""The error that users can fix, and the wording of lists in messages."""

from collections.abc import Iterable


class InputError(ValueError):
    """A fault in files or settings. The message names the cause and the remedy, and needs no traceback."""


def first_few(names: Iterable[object], limit: int = 5) -> str:
    """The first few names and a count of the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - limit} more" if len(listed) > limit else ""
    return ", ".join(listed[:limit]) + rest
