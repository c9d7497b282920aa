"""A MkDocs hook that renders equations to MathML, so that the manual needs no script or network."""

import html
import re
from typing import Any

from latex2mathml.converter import convert

EQUATION = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_page_content(content: str, **_: Any) -> str:
    display = {"span": "inline", "div": "block"}
    return EQUATION.sub(lambda m: convert(html.unescape(m[2]), display=display[m[1]]), content)
