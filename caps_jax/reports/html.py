"""Builds a self-contained HTML page. Any text that is not an `Html` is escaped."""

import base64
import html
import io
from collections.abc import Iterable

from PIL import Image

from caps_jax.support.console import printable

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1b1b1b; background: white;
  max-width: 1100px; margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h2 { margin-top: 2em; border-bottom: 1px solid #ccc }
img { max-width: 100%; vertical-align: top }
figure { margin: 0; width: 200px; font-size: 13px }
figure img { margin-right: 2px }
table { border-collapse: collapse; font-size: 13px }
th, td { padding: 3px 7px; text-align: center; max-width: 12em; font-weight: normal }
summary { cursor: pointer }
.row { display: flex; flex-wrap: wrap; gap: 16px }
.wide { overflow-x: auto }
.counts td { border: 1px solid #ddd }
.scores { margin: 1em 0; font-size: 14px }
.scores th, .scores td { text-align: left; max-width: 20em; border-bottom: 1px solid #ddd }
.scores td { white-space: nowrap }
.scores tr:first-child th { font-weight: 600 }
.large figure { width: 256px }
.overlays th, .overlays td { max-width: none }
.caption { text-align: left; padding-bottom: 1em }
.faint { color: #666 }
.wrong, .warning { color: #b00020 }
.sharp { image-rendering: pixelated }
"""


class Html(str):
    """Markup that is already escaped."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """Returns an element. `class_` stands for the attribute `class`."""
    pairs = "".join(f' {k.rstrip("_")}="{_escape(v)}"' for k, v in attributes.items())
    inside = "".join(x if isinstance(x, Html) else _escape(x) for x in children)
    return Html(f"<{name}{pairs}>" + ("" if name in ("img", "meta") else f"{inside}</{name}>"))


def table_row(headings: Iterable[object], cells: Iterable[object] = ()) -> Html:
    return tag("tr", *(tag("th", x) for x in headings), *(tag("td", x) for x in cells))


def picture(image: Image.Image, alt: str, is_photo: bool = False, **attributes: object) -> Html:
    """Returns an img element with the image embedded in it."""
    file, kind = io.BytesIO(), "jpeg" if is_photo else "png"
    image.save(file, kind, quality=92)
    source = f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
    return tag("img", src=source, alt=alt, **attributes)


def page(title: str, *body: Html, reload_seconds: int | None = None) -> str:
    reload = {"http-equiv": "refresh", "content": reload_seconds}
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width"),
        tag("meta", **reload) if reload_seconds else Html(),
        tag("title", title),
        tag("style", Html(_STYLE)),
    )
    return "<!doctype html>" + tag("html", head, tag("body", tag("h1", title), *body), lang="en")


def _escape(value: object) -> str:
    return html.escape(printable(str(value)))
