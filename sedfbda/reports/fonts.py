"""Finding fonts for labels in any script."""

import logging
from functools import cache

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

log = logging.getLogger(__name__)

USUAL_FAMILY = "DejaVu Sans"  # matplotlib brings it


def fit_fonts(figure: Figure) -> None:
    """Give each text the installed fonts that its characters need."""
    texts = [text for text in figure.findobj(Text) if not text.get_text().isascii()]
    families = {character: _family_with(character) for text in texts for character in text.get_text()}
    if None in families.values():
        _say_once()
    for text in texts:
        text.set_fontfamily(list(dict.fromkeys([USUAL_FAMILY, *filter(None, map(families.get, text.get_text()))])))


@cache
def _family_with(character: str) -> str | None:
    fonts = [
        font for font in font_manager.fontManager.ttflist if "lastresort" not in font.name.replace(" ", "").lower()
    ]
    for font in sorted(fonts, key=lambda font: font.name != USUAL_FAMILY):
        if ord(character) in _characters(font.fname):
            return font.name
    return None


@cache
def _characters(file: str) -> frozenset[int]:
    return frozenset(FT2Font(file).get_charmap())


@cache
def _say_once() -> None:
    log.warning(
        "No installed font has some of the names' characters, so pictures show boxes. "
        f"Install one, such as Noto, and delete the list of fonts in {matplotlib.get_cachedir()}."
    )
