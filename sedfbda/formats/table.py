"""A table that has been read: its columns by what they hold, and its cells as numbers."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from sedfbda.errors import InputError, first_few
from sedfbda.formats.columns import USUAL_NAMES, Columns, Role, column_key, how_to_name
from sedfbda.formats.numbers import doubtful_marks, parse_number, undecided_mark

_IN_SECONDS = re.compile(r"(?<=\d) ?(s|sec|seconds)$")


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """Rows with at least as many cells as the header has. A file without a header is given one."""

    path: Path
    header: list[str]
    rows: list[Row]
    separator: str = "\t"
    has_header: bool = True
    named: Columns = Columns()
    checksums: dict[int, str] = field(default_factory=dict)  # of detections, by line; removed from the cells

    @cached_property
    def keys(self) -> list[str]:
        return [column_key(name) for name in self.header]

    def matching(self, pattern: str) -> list[int]:
        return [column for column, key in enumerate(self.keys) if re.fullmatch(pattern, key)]

    def find(self, role: Role) -> int | None:
        """The column that the user has named for `role`, or else that with the most usual name."""
        named = self.named.key(role)
        for pattern in [re.escape(named), *USUAL_NAMES[role]] if named else USUAL_NAMES[role]:
            found = self.matching(pattern)
            if len(found) > 1:
                raise InputError(
                    f"{self.path} has more than one `{role}` column: {self.names(found)}. "
                    f"Remove one, or name the right one with {how_to_name(role)}."
                )
            if found:
                return found[0]
        return None

    def column(self, role: Role) -> int:
        if (column := self.find(role)) is None:
            raise InputError(
                f"{self.path} has no `{role}` column. Its columns are {first_few(self.header, 12)}. "
                f"Name it with {how_to_name(role)}."
            )
        return column

    def names(self, columns: Iterable[int]) -> str:
        return first_few(f"`{self.header[column]}`" for column in columns)

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]

    def get_cell(self, row: Row, key: str) -> str:
        """Return the cell in the column with this key, or an empty string if there is no such column."""
        return row.cells[self.keys.index(key)] if key in self.keys else ""

    def error(self, row: Row, message: str) -> InputError:
        return InputError(f"{self.path}, line {row.line}: {message}")

    def require_no_extra_cells(self) -> None:
        for row in self.rows:
            if any(row.cells[len(self.header) :]):
                remedy = "Quote any cell that holds the separator" + ("" if self.has_header else ", or add a header")
                raise self.error(row, f"there are more cells than columns. {remedy}.")

    def number(self, row: Row, column: int) -> float:
        """A finite number, written with a decimal point or a decimal comma, or a clock time in seconds."""
        text = _IN_SECONDS.sub("", row.cells[column])
        value, mark = parse_number(text), undecided_mark(text)
        if mark and mark in self._doubtful_marks:
            plain = f"{text.replace(mark, '')} or {text.replace(mark, '.')}0"
            raise self.error(row, f"{text} may hold a decimal or a thousands mark. Write {plain}.")
        if value is None or not math.isfinite(value):
            raise self.error(row, f"{self.header[column]} is {text!r}. Write a plain number, such as 1.25.")
        return value

    @cached_property
    def _doubtful_marks(self) -> set[str]:
        counted = self.matching("(?!selection|.*freq|.*hz$|.*label|.*id$|index|unnamed).+")
        named = filter(None, (self.named.key("onset"), self.named.key("offset")))
        timed = self.matching("|".join([*USUAL_NAMES["onset"], *USUAL_NAMES["offset"], "duration.*", *named]))
        cells, times = ([cell for column in columns for cell in self.cells(column)] for columns in (counted, timed))
        return doubtful_marks(cells, times, self.separator)
