"""Builds HTML and SVG in which text stays text: whatever is not `Markup` is escaped."""

from collections.abc import Iterable
from html import escape

from graphconv.scheduler.dumps.labels import printable


class Markup(str):
    """Finished markup."""


def element(name: str, /, *children: str, **attributes: str | float | None) -> Markup:
    """An attribute such as `class_` or `data_step` is written `class` or `data-step`."""
    opening = [name]
    for key, value in attributes.items():
        if value is not None:
            text = f"{value:.1f}" if isinstance(value, float) else escape(printable(str(value)))
            opening.append(f'{key.rstrip("_").replace("_", "-")}="{text}"')
    body = "".join(
        child if isinstance(child, Markup) else escape(printable(child)) for child in children
    )
    return Markup(f"<{' '.join(opening)}>{body}</{name}>")


def folded(heading: str, *children: str, **attributes: str | int | None) -> Markup:
    return element("details", element("summary", heading), *children, **attributes)


def listed(steps: Iterable[int]) -> str:
    return " ".join(map(str, steps))


def lines(*texts: str) -> Markup:
    """Text on several lines, for a tooltip or a `pre`."""
    return Markup("\n".join(escape(printable(text)) for text in texts))


def wrapping_at_commas(text: str) -> Markup:
    """A browser would break a list without spaces in the middle of a word."""
    return Markup(escape(printable(text)).replace(",", ",<wbr/>"))


def svg(width: float, height: float, label: str, *children: str, class_: str) -> Markup:
    size = {"width": f"{width:.0f}", "height": f"{height:.0f}"}
    size["viewBox"] = f"0 0 {size['width']} {size['height']}"
    return element("svg", *children, **size, role="img", aria_label=label, class_=class_)
