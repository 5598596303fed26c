"""`sedfbda cache`."""

import math
from collections import defaultdict
from datetime import date

from tabulate import tabulate

from sedfbda.cache import cache_folder, cached_files, prune
from sedfbda.cli.main import command_parser
from sedfbda.errors import InputError


def run(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.add_argument("folder", nargs="?", help="a data.cache_dir (default: $SEDFBDA_CACHE, or the user's cache)")
    parser.add_argument("--keep", type=float, metavar="GB", help="remove the longest unused entries beyond this size")
    options = parser.parse_args(arguments)
    cache = cache_folder(options.folder)
    if options.folder and not cache.is_dir():
        raise InputError(f"{cache} is not a folder. Give the data.cache_dir of your runs.")
    if options.keep is not None:
        if not 0 <= options.keep < math.inf:
            raise InputError("--keep is a size in GB, from 0 up.")
        print(f"Freed {prune(cache, options.keep * 1e9) / 1e9:.3f} GB.")
    by_folder = defaultdict(list)
    for file in cached_files(cache):
        by_folder[file.path.parent.name].append(file)
    rows = [
        [name, len(files), sum(file.size for file in files) / 1e9, date.fromtimestamp(files[-1].last_used)]
        for name, files in by_folder.items()
    ]
    print(tabulate(rows, [str(cache), "Files", "GB", "Last used"], floatfmt=".3f") if rows else f"{cache} is empty.")
