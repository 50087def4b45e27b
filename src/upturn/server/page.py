"""The page at `/`. Its formulas are trees of MathML, built node by node and never as markup."""

import html
import re
import unicodedata
from collections import Counter
from typing import Annotated, Any
from xml.etree.ElementTree import Element

import pydantic
from pydantic import Field, TypeAdapter

from upturn.server.errors import ApiError
from upturn.server.service import Service

Formulas = TypeAdapter(
    Annotated[list[Annotated[str, Field(max_length=2000)]], Field(max_length=100)]
)
_LAYOUT = (
    *("accent", "columnalign", "displaystyle", "fence", "form", "linethickness", "mathvariant"),
    *("maxsize", "minsize", "notation", "stretchy", "width"),
)


def render(service: Service, locked: bool) -> str:
    import jinja2  # here, like the converter below, since a server should be ready at once

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("upturn.server", "assets"), autoescape=True
    )
    threshold = service.own.corrector.backend.recipe.threshold if service.own else None
    shown = {"strategy": service.policy.name, "threshold": threshold, "locked": locked}
    return pages.get_template("page.html").render(shown)


def formulas(body: bytes) -> list[Any]:
    try:
        return list(map(_tree_of, Formulas.validate_json(body)))
    except pydantic.ValidationError:
        raise ApiError(400, "invalid_request", "Send a list of short formulas.") from None


def _tree_of(latex: str) -> list[Any] | None:
    """[tag, attributes, children or text], or None for what must stay as it was written."""
    if "\\newcommand" in latex or "\\def" in latex or "\\newenvironment" in latex:
        return None  # a few of these can expand without end
    from latex2mathml.converter import convert_to_element

    try:
        # In LaTeX a bare % begins a comment, and a model means a percentage.
        element = convert_to_element(re.sub(r"(?<!\\)%", r"\\%", latex))
    except Exception:  # the library has a kind of its own for each mistake
        return None
    shown = unicodedata.normalize("NFKC", html.unescape("".join(element.itertext())))
    lost = Counter(re.findall(r"[\d%#]", latex)) - Counter(shown)
    return None if lost else _tree(element)


def _tree(node: Element) -> list[Any]:
    attributes = {name: value for name, value in node.attrib.items() if name in _LAYOUT}
    return [node.tag, attributes, list(map(_tree, node)) or html.unescape(node.text or "")]
