"""`sedfbda download`."""

from pathlib import Path

import pooch

from sedfbda.cli.main import command_parser
from sedfbda.datasets.download import ARCHIVES, ZENODO, download
from sedfbda.files import require_writable

AFTERWARDS = """\
The synthetic set on Zenodo is 2021's, with 10,000 clips. The paper's 2,584 clips exist only as Scaper recipes.
The weak, unlabelled, validation and strong recordings come from YouTube, and many are gone. The `desed` package
fetches them. It does not import on Python 3.14, so give it an environment of its own, which needs a C++ compiler.
Run these commands in an empty directory, since `desed` deletes ./tmp. It also replaces the label tables.

  conda create -n desed -c conda-forge python=3.12 pip ffmpeg sox
  conda activate desed
  pip install desed==1.3.8 "setuptools<81" "librosa<1" "yt-dlp[default,deno]"
  python -c "import desed, sys; desed.download_audioset_data(sys.argv[1], audioset=True)" "{root}"

Then leave that environment, and train with --data.root "{root}"\
"""


def run(command: str, arguments: list[str]) -> None:
    parser = command_parser(command)
    parser.add_argument("root", type=Path, help="the folder to fill")
    parser.add_argument("--parts", nargs="+", choices=ARCHIVES, default=list(ARCHIVES), help="default: all")
    parser.add_argument("--host", default=ZENODO, help="Zenodo, or a mirror of it")
    options = parser.parse_args(arguments)
    require_writable(options.root / ".downloads" / "archive")
    pooch.get_logger().setLevel("WARNING")
    for part in options.parts:
        download(ARCHIVES[part], options.root, options.host.rstrip("/"))
        print(f"{ARCHIVES[part].name} is unpacked.")
    print(AFTERWARDS.format(root=options.root.resolve()))
