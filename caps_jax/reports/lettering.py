"""Users' names in pictures, which, unlike a browser, have one font for a line."""

import functools

from matplotlib import font_manager
from PIL import ImageFont

from caps_jax.support.console import printable

_SIZE = 12


def usual_font() -> ImageFont.FreeTypeFont:
    """Matplotlib's own font, which has accents."""
    return ImageFont.truetype(font_manager.findfont("DejaVu Sans"), _SIZE)


def legible(text: str, otherwise: str) -> tuple[str, ImageFont.FreeTypeFont]:
    """One line, and an installed font that has its letters; or else `otherwise`."""
    line = " ".join(printable(text).split())
    path = _font_with(frozenset(map(ord, line)))
    return (line, ImageFont.truetype(path, _SIZE)) if path else (otherwise, usual_font())


@functools.cache
def _font_with(letters: frozenset[int]) -> str | None:
    installed = (x.fname for x in font_manager.fontManager.ttflist if "Last Resort" not in x.name)
    for path in (str(font_manager.findfont("DejaVu Sans")), *sorted(installed)):
        if all(map(font_manager.get_font(path).get_char_index, letters)):
            return path
    return None
