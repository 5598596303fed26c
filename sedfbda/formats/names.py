"""Matching the clip names of one source with those of another."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Container, Iterable

from sedfbda.audio import clip_id


def match_clips(wanted: Iterable[str], available: Iterable[str]) -> dict[str, str]:
    """For each wanted name, the available one that means the same recording, if just one does.

    Exact names come first. Then the audio suffix, letter case and leading folders may differ. But where
    the two sources are seen to share a root, `north/a.wav` is not `a.wav`.
    """
    wanted, free = list(dict.fromkeys(wanted)), dict.fromkeys(available)
    matches = {name: name for name in wanted if name in free}
    for spell in (clip_id, loose_name):
        index = defaultdict(list)
        for name in free.keys() - matches.values():
            index[spell(name)].append(name)
        matches |= {
            name: index[spell(name)][0] for name in wanted if name not in matches and len(index[spell(name)]) == 1
        }

    top_directories = {loose_name(name).partition("/")[0] for name in free if "/" in name}
    shortenable = {
        name
        for name in wanted
        if re.match(r"[/\\~.]|\w:", name) or not (matches or loose_name(name).partition("/")[0] in top_directories)
    }
    # Each match can leave another name with a single candidate.
    while new_matches := _match_by_ending(
        [name for name in wanted if name not in matches], free.keys() - matches.values(), shortenable
    ):
        matches |= new_matches
    return matches


def _match_by_ending(names: list[str], available: Iterable[str], shortenable: Container[str]) -> dict[str, str]:
    """Match paths of which one ends with the other. Only `shortenable` names may be the longer path."""
    if not names:
        return {}
    by_path, by_ending = defaultdict(list), defaultdict(list)
    for name in available:
        by_path[loose_name(name)].append(name)
        for ending in list_path_endings(name):
            by_ending[ending].append(name)
    names_by_candidate = defaultdict(list)
    for name in names:
        endings = list_path_endings(name) if name in shortenable else []
        candidates = by_ending[loose_name(name)] or next((by_path[end] for end in endings if by_path[end]), [])
        if len(candidates) == 1:
            names_by_candidate[candidates[0]].append(name)
    matches = {}
    for candidate, competitors in names_by_candidate.items():
        # The name that shares the most path components with the candidate wins, unless there is a tie.
        depths = [min(len(list_path_endings(name)), len(list_path_endings(candidate))) for name in competitors]
        if depths.count(max(depths)) == 1:
            matches[competitors[depths.index(max(depths))]] = candidate
    return matches


def loose_name(name: str) -> str:
    """A clip's name without what differs between machines: suffix, letter case, slashes and Unicode form."""
    return unicodedata.normalize("NFC", clip_id(name)).replace("\\", "/").casefold()


def list_path_endings(name: str) -> list[str]:
    """The name without its first folder, without its first two, and so on."""
    parts = loose_name(name).split("/")
    return ["/".join(parts[depth:]) for depth in range(1, len(parts))]


def youtube_segment(name: str) -> tuple[str, float, float] | None:
    """The video and the span in a DESED name, which is spelt differently in the public set."""
    found = re.fullmatch(r"Y?([\w-]{11})_(\d+(?:\.\d+)?)_(\d+(?:\.\d+)?)", clip_id(name).rpartition("/")[2])
    return (found[1], float(found[2]), float(found[3])) if found else None
