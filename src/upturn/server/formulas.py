"""LaTeX as trees of MathML, which the page builds node by node and never as markup."""

import html
from typing import Annotated, Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from pydantic import Field, TypeAdapter

Formulas = TypeAdapter(
    Annotated[list[Annotated[str, Field(max_length=2000)]], Field(max_length=100)]
)
_LAYOUT = (
    *("accent", "columnalign", "displaystyle", "fence", "form", "linethickness", "mathvariant"),
    *("maxsize", "minsize", "notation", "stretchy", "width"),
)


def tree_of(latex: str) -> list[Any] | None:
    """[tag, attributes, children or text], or None for what must stay as it was written."""
    if "\\newcommand" in latex or "\\def" in latex or "\\newenvironment" in latex:
        return None  # a few of these can expand without end
    try:
        return _tree(convert_to_element(latex))
    except Exception:  # the library has a kind of its own for each mistake
        return None


def _tree(node: Element) -> list[Any]:
    attributes = {name: value for name, value in node.attrib.items() if name in _LAYOUT}
    return [node.tag, attributes, list(map(_tree, node)) or html.unescape(node.text or "")]
