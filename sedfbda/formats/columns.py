"""What a table's columns are called, by DESED, Raven, BirdNET, vak, DAS and people."""

import difflib
import re
from dataclasses import dataclass
from typing import Literal

Role = Literal["filename", "onset", "offset", "label"]

_TIME = "(event|call|segment|time|t)?({})(time)?(in)?"
_SECONDS, MILLISECONDS = "(s|secs?|seconds?)", "(ms|msecs?|milliseconds?)"


def _time_names(usual: str, words: str, others: str) -> list[str]:
    name = _TIME.format(words)
    elan_names = [name + "ssmsec", name + "hhmmssms"]
    return [usual, name + _SECONDS, *elan_names, name + MILLISECONDS, f"{name}|{others}"]


# Patterns for `column_key`s. Where a table has columns for several of them, the first pattern's is used.
USUAL_NAMES: dict[Role, list[str]] = {
    "filename": [
        "filename",
        "file|fname|(audio|wav|sound|source|input|in|begin|recording)(file|filename)",
        "(file|audio|wav|sound|begin|notated|recording)?(file)?path",
        "(audio|wav|recording|clip)(name|id)?|fileid",
    ],
    "onset": _time_names("onset", "onset|start|begin", "tmin"),
    "offset": _time_names("offset", "offset|end|stop", "tmax"),
    "label": ["eventlabel", "eventlabels", "label", "labels", "tags?", "text", "commonname"],
}
_ANY_USUAL_NAME = {role: re.compile("|".join(patterns)) for role, patterns in USUAL_NAMES.items()}
# Any of these may be the label, so a table with two of them is ambiguous.
LIKELY_LABELS = "annotation|species|class|classname|category|event|soundevent|sound|name"
OPTIONS: dict[Role, str] = {"filename": "file", "onset": "onset", "offset": "offset", "label": "label"}


@dataclass(frozen=True)
class Columns:
    """The columns that a user has named. Each applies in the tables that have it, and the usual names in the others."""

    label: str | None = None
    filename: str | None = None
    onset: str | None = None
    offset: str | None = None

    def key(self, role: Role) -> str | None:
        name = getattr(self, role)
        return name and column_key(name)

    def near_miss(self, header: list[str]) -> tuple[str, str] | None:
        """A name that the header lacks, with an unusual one there that is nearly the same."""
        keys = {column_key(name): name for name in header}
        for role in USUAL_NAMES:
            expected = self.key(role)
            if not expected or expected in keys:
                continue
            unusual = [key for key, name in keys.items() if not Columns().roles_in([name])]
            if close := difflib.get_close_matches(expected, unusual, 1, 0.85):
                return getattr(self, role), keys[close[0]]
        return None

    def roles_in(self, header: list[str]) -> set[Role]:
        keys = [column_key(name) for name in header if len(name) < 100]
        return {
            role for role, usual in _ANY_USUAL_NAME.items() if self.key(role) in keys or any(map(usual.fullmatch, keys))
        }


def column_key(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.casefold())


def how_to_name(*roles: Role) -> str:
    flags = " and ".join(f"--{OPTIONS[role]}-column" for role in roles)
    settings = " and ".join(f"--data.{OPTIONS[role]}_column" for role in roles)
    return f"{flags}, or in fit and check {settings}"
