"""Draws Towline beside its peers, as an SVG image of bars that each start at zero."""

from dataclasses import dataclass
from html import escape

from report import Figures, rounded
from systems import CONTENDERS

COLUMNS = 2
MARGIN = 20
PANEL_WIDTH = 440
PANEL_HEIGHT = 164
HEADER_HEIGHT = 66
LABEL_WIDTH = 146
LONGEST_BAR = 190
ROW_HEIGHT = 21
BAR_HEIGHT = 14

# It has a background of its own, because a page's theme need not be the one that the image is told.
STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.page { fill: #ffffff }
.title { font-size: 16px }
.note { fill: #59636e }
text.ours, .title, .heading { font-weight: 600 }
rect.ours { fill: #0969da }
rect.peer { fill: #9aa4af }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .page { fill: #0d1117 }
  .note { fill: #9198a1 }
  rect.ours { fill: #4493f8 }
  rect.peer { fill: #656c76 }
}
"""

TITLE = "Towline beside its peers, with two slots on one machine"
SUBTITLE = "Towline syncs every task and result to disk; the others do not. The best is on top."


@dataclass(frozen=True)
class Panel:
    heading: str
    unit: str
    suffix: str  # Of the keys, which begin with the name of a system.
    systems: dict[str, str]
    less_is_better: bool = False


_PYTHON = {name: contender.title for name, contender in CONTENDERS.items()}
_COMMANDS = {"towline": "Towline", "xargs": "xargs", "parallel": "GNU parallel"}
PANELS = [
    Panel("Python: a task for each small item", "tasks/s", "map_per_s", _PYTHON),
    Panel("Python: small items in chunks of 1,000", "items/s", "chunked_per_s", _PYTHON),
    Panel("Python: items of 1 MiB", "MiB/s", "large_mib_per_s", _PYTHON),
    Panel("Python: round trip of a lone call", "µs", "round_trip_us", _PYTHON, True),
    Panel("Python: from import to the first result", "seconds", "startup_s", _PYTHON, True),
    Panel("Commands: /bin/true", "runs/s", "runs_per_s", _COMMANDS),
]


def can_draw(figures: Figures) -> bool:
    return all(f"{name}_{panel.suffix}" in figures for panel in PANELS for name in panel.systems)


def _text(x: float, y: float, style: str, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:g}" y="{y:g}" class="{style}" text-anchor="{anchor}">{escape(text)}</text>'


def _panel(figures: Figures, panel: Panel, left: int, top: int) -> list[str]:
    values = {name: float(figures[f"{name}_{panel.suffix}"]) for name in panel.systems}
    ranked = sorted(values, key=lambda name: values[name], reverse=not panel.less_is_better)
    better = "less" if panel.less_is_better else "more"
    shapes = [
        _text(left, top + 14, "heading", panel.heading),
        _text(left, top + 31, "note", f"{panel.unit}; {better} is better"),
    ]
    x = left + LABEL_WIDTH
    for row, name in enumerate(ranked):
        y = top + 42 + row * ROW_HEIGHT
        line = y + BAR_HEIGHT - 2
        width = round(max(1, LONGEST_BAR * values[name] / max(values.values())), 1)
        style = "ours" if name == "towline" else "peer"
        shapes += [
            _text(x - 8, line, style, panel.systems[name], anchor="end"),
            f'<rect x="{x}" y="{y}" width="{width:g}" height="{BAR_HEIGHT}" class="{style}"/>',
            _text(x + width + 6, line, style, rounded(values[name])),
        ]
    return shapes


def svg(figures: Figures) -> str:
    """Needs can_draw(figures)."""
    width = MARGIN + COLUMNS * PANEL_WIDTH
    height = HEADER_HEIGHT + len(PANELS) // COLUMNS * PANEL_HEIGHT
    shapes = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" role="img">',
        f"<title>{TITLE}</title>",
        f"<style>{STYLE}</style>",
        f'<rect width="{width}" height="{height}" rx="6" class="page"/>',
        _text(MARGIN, 30, "title", TITLE),
        _text(MARGIN, 50, "note", SUBTITLE),
    ]
    for place, panel in enumerate(PANELS):
        row, column = divmod(place, COLUMNS)
        left, top = MARGIN + column * PANEL_WIDTH, HEADER_HEIGHT + row * PANEL_HEIGHT
        shapes += _panel(figures, panel, left, top)
    return "\n".join([*shapes, "</svg>\n"])
