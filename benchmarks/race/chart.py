"""A comparison as one SVG image: a panel of bars for each row of the table."""

import math
from collections.abc import Iterator, Sequence
from xml.sax.saxutils import escape

from benchmarks.common.engines import FOVEAL
from benchmarks.race.results import Results, Score, describe_limits, scores

WIDTH, MARGIN, GUTTER, COLUMNS = 860, 28, 44, 2
PANEL_WIDTH = (WIDTH - 2 * MARGIN - (COLUMNS - 1) * GUTTER) // COLUMNS
HEADER_HEIGHT, TITLE_HEIGHT, ROW_HEIGHT, BAR_HEIGHT, PANEL_GAP = 118, 13, 20, 13, 36
NAME_WIDTH, VALUE_WIDTH = 104, 46

# It paints its own background, since a page's theme need not be the system's.
STYLE = """
svg { --page: #fff; --edge: #d1d9e0; --ink: #1f2328; --faint: #59636e; --track: #eff2f5;
  --ours: #0969da; --variant: #54aeff; --peer: #9aa4af; }
@media (prefers-color-scheme: dark) {
  svg { --page: #0d1117; --edge: #3d444d; --ink: #f0f6fc; --faint: #9198a1; --track: #1c222b;
    --ours: #4493f8; --variant: #2b62ad; --peer: #656c76; }
}
text { font: 12px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif;
  fill: var(--faint); }
.heading, .title, .strong { fill: var(--ink); font-weight: 600; }
.heading { font-size: 19px; }
.title { font-size: 13.5px; }
.title tspan { fill: var(--faint); font-weight: 400; }
.end { text-anchor: end; }
.wins { fill: var(--ours); font-weight: 600; }
.page { fill: var(--page); stroke: var(--edge); }
.track { fill: var(--track); }
.ours { fill: var(--ours); }
.variant { fill: var(--variant); }
.peer { fill: var(--peer); }
.limit { stroke: var(--faint); stroke-dasharray: 2 3; }
"""


def svg(results: Results) -> str:
    panels = [score for score in scores(results, results.isa) if score.times]
    # A variant with another instruction set has another limit, so it is only in the table.
    engines = [e["name"] for e in results.engines if e["isa"] in (None, results.isa)]
    bars = [[name for name in engines if name in score.times] for score in panels]
    shares = [
        score.share(name) for score, names in zip(panels, bars, strict=True) for name in names
    ]
    track = (PANEL_WIDTH - NAME_WIDTH - VALUE_WIDTH) / max([1, *shares])

    heading = "Speed, as a share of what the machine can do"
    limits = describe_limits(results, results.isa)
    body = [
        _text(MARGIN, 42, heading, "heading"),
        _text(MARGIN, 63, f"Medians over HTTP, on {results.threads} cores of {results.processor}."),
        _text(MARGIN, 80, f"Longer is faster. The dashed line is the limit: the work at {limits}."),
    ]
    y = HEADER_HEIGHT
    for line in range(math.ceil(len(panels) / COLUMNS)):
        places = slice(line * COLUMNS, (line + 1) * COLUMNS)
        for column, (score, names) in enumerate(zip(panels[places], bars[places], strict=True)):
            x = MARGIN + column * (PANEL_WIDTH + GUTTER)
            body += [f'<g transform="translate({x} {y})">', *_panel(score, names, track), "</g>"]
        y += TITLE_HEIGHT + ROW_HEIGHT * max(map(len, bars[places])) + PANEL_GAP
    height = y - PANEL_GAP + MARGIN - 6
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img">',
            f"<title>{heading}</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="page" x=".5" y=".5" width="{WIDTH - 1}" height="{height - 1}" rx="8"/>',
            *body,
            "</svg>\n",
        ]
    )


def _panel(score: Score, names: Sequence[str], track: float) -> Iterator[str]:
    """`track` is the length of a bar at the limit."""
    figure = score.figure
    label = figure.label[0].upper() + figure.label[1:]
    yield f'<text class="title">{label} <tspan>({figure.unit})</tspan></text>'
    if FOVEAL in names and (lead := score.lead(FOVEAL)):
        style = "end wins" if lead > 1 else "end"
        yield _text(PANEL_WIDTH, 0, f"{lead:.2f}x the best peer", style)
    for row, name in enumerate(names):
        y = TITLE_HEIGHT + row * ROW_HEIGHT
        kind = "peer" if name in score.peers else "ours" if name == FOVEAL else "variant"
        weight = "" if kind == "peer" else "strong"
        yield _text(0, y + 11, name, weight)
        yield _bar(y, track, "track")
        yield _bar(y, track * score.share(name), kind)
        yield _text(PANEL_WIDTH, y + 11, figure.show(score.seconds(name)), f"end {weight}")
    bottom = TITLE_HEIGHT + len(names) * ROW_HEIGHT - (ROW_HEIGHT - BAR_HEIGHT)
    yield f'<path class="limit" d="M{NAME_WIDTH + track:.1f} {TITLE_HEIGHT - 3}V{bottom + 3}"/>'


def _bar(y: int, length: float, style: str) -> str:
    size = f'width="{length:.1f}" height="{BAR_HEIGHT}"'
    return f'<rect class="{style}" x="{NAME_WIDTH}" y="{y}" {size} rx="2"/>'


def _text(x: int, y: int, text: str, style: str = "") -> str:
    return f'<text class="{style.strip()}" x="{x}" y="{y}">{escape(text)}</text>'
