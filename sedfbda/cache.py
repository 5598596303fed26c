"""The folder that features and embeddings are stored in, and pruning it."""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

import platformdirs

from sedfbda.errors import InputError
from sedfbda.files import PathLike, require_writable, scratch_folder

_OWN_FOLDER, _OWN_FILE = r"(features|embeddings)-[0-9a-f]{12}", r"[0-9a-f]{32}|\.[0-9a-f]{32}\.partial"
ABANDONED_SECONDS = 3600  # a partial file that nothing was written to for this long is a killed run's


class CachedFile(NamedTuple):
    last_used: float
    size: int
    path: Path


def cache_folder(given: PathLike | None = None) -> Path:
    """By default $SEDFBDA_CACHE, the user's cache folder or, where that is read-only, one for this process."""
    if chosen := given or os.environ.get("SEDFBDA_CACHE"):
        return Path(chosen)
    folder = Path(platformdirs.user_cache_dir("sedfbda"))
    try:
        require_writable(folder / "entry")
    except InputError:
        return scratch_folder()
    return folder


def cached_files(cache: Path) -> list[CachedFile]:
    """The store's own files, the longest unused first."""
    files = []
    for path in cache.glob("*/*"):
        if re.fullmatch(_OWN_FOLDER, path.parent.name) and re.fullmatch(_OWN_FILE, path.name) and path.is_file():
            stat = path.stat()
            files.append(CachedFile(stat.st_mtime, stat.st_size, path))
    return sorted(files)


def prune(cache: Path, most_bytes: float) -> int:
    """Remove the longest unused files until the rest fit. Returns the bytes freed."""
    files, freed = cached_files(cache), 0
    total = sum(file.size for file in files)
    for file in files:
        is_partial = file.path.suffix == ".partial"
        is_unwanted = time.time() - file.last_used > ABANDONED_SECONDS if is_partial else total - freed > most_bytes
        if is_unwanted:
            file.path.unlink(missing_ok=True)
            freed += file.size
    for folder in {file.path.parent for file in files}:
        if not folder.is_symlink() and not any(folder.iterdir()):
            folder.rmdir()
    return freed
