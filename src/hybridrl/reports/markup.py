"""Build HTML. Every string is escaped unless `render_tag` produced it.

Importing a template engine would take longer than rendering a whole page.
"""

from typing import Any

_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&quot;"}
# HTML forbids most control characters, and a bidirectional override would reorder the surrounding text.
_UNPRINTABLE = [*range(9), *range(11, 32), *range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_ESCAPES = str.maketrans(_ENTITIES) | dict.fromkeys(_UNPRINTABLE, "\ufffd")
_VOID_ELEMENTS = {"meta"}


class Html(str):
    """Escaped markup. Concatenating or formatting it gives a plain string, which is escaped again."""


def render_tag(element: str, /, *children: Any, **attributes: Any) -> Html:
    """Render one element.

    Args:
        element: The tag name.
        *children: Text, `Html`, or nested lists of them. None is omitted.
        **attributes: `class_` becomes "class", and `aria_label` "aria-label". None is omitted.
    """
    start_tag = element + "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_escape_text(value)}"'
        for name, value in attributes.items()
        if value is not None
    )
    if element in _VOID_ELEMENTS:
        return Html(f"<{start_tag}>")
    return Html(f"<{start_tag}>{_render_child(children)}</{element}>")


def _render_child(child: Any) -> str:
    if isinstance(child, Html):
        return child
    if isinstance(child, list | tuple):
        return "".join(map(_render_child, child))
    return "" if child is None else _escape_text(child)


def _escape_text(value: Any) -> str:
    # A file name that is not valid UTF-8 contains lone surrogates, which cannot be encoded.
    return str(value).translate(_ESCAPES).encode(errors="replace").decode()
