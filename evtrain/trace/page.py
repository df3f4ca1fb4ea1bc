"""Export as one HTML page that needs no network, drawn by Plotly."""

import html
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

from evtrain.errors import ConfigError, printable
from evtrain.trace.reader import RankTrace
from evtrain.trace.samples import Samples
from evtrain.trace.spans import Span, duration
from evtrain.trace.summary import clock_note

Plot = dict[str, Any]
# Over all ranks. A browser draws this many bars in a few seconds.
MOST_SPANS = 6000
_RANK_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#000000")
_ALARM = "#d7191c"
_OUTLINE = {"width": 0.5, "color": "rgba(0, 0, 0, 0.25)"}
# A guard is too quick to be seen by its own width.
_ALARM_OUTLINE = {"width": 3, "color": _ALARM}
_SPAN_COLOURS = {
    "stage": "#8fb8de",
    "signal": "#bdbdbd",
    "handler": "#66c2a5",
    "wait for data": "#f2b441",
    "wait for ranks": "#b294d1",
    "veto or error": _ALARM,
}
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 1200px; margin: 1em auto;
  padding: 0 1em; overflow-wrap: anywhere }}
h1 {{ font-size: 1.4em }} h2 {{ font-size: 1.1em; margin: 1em 0 .3em }} p {{ margin: .2em 0 }}
td, th {{ text-align: left; vertical-align: top; padding: .1em 1.5em .1em 0; min-width: 4em }}
</style>
<h1>{title}</h1>
{notes}
<h2>Loss and gradient norm</h2>
{curves}
<h2>Timeline</h2>
{timeline_notes}
{timeline}
{marks}
</html>
"""


def write_page(traces: Sequence[RankTrace], steps: range, out: TextIO) -> None:
    """Write the page. `steps` chooses what the timeline shows."""
    try:
        from plotly.io import to_html  # type: ignore[import-untyped]
    except ImportError:
        raise ConfigError("An HTML page needs Plotly. Run `pip install plotly`.") from None

    ranks = [Samples(trace, steps, max(MOST_SPANS // len(traces), 1)) for trace in traces]
    config = {"displaylogo": False, "responsive": True, "showSendToCloud": False}

    def draw(figure: Plot, name: str, with_library: bool) -> str:
        figure["layout"] |= {"template": "plotly_white", "margin": {"t": 55, "b": 45, "r": 10}}
        options = {"config": config, "div_id": name, "include_plotlyjs": with_library}
        height = figure["layout"]["height"]
        return str(to_html(figure, full_html=False, default_height=f"{height}px", **options))

    first = traces[0]
    notes = [f"Packs: {', '.join(first.packs) or 'none'}", *clock_note(first)]
    out.write(
        _PAGE.format(
            title=_text(f"Trace of {Path(first.name).parent}"),
            notes=_paragraphs(notes),
            curves=draw(_curves(ranks), "curves", with_library=True),
            timeline_notes=_paragraphs(list(_timeline_notes(ranks))),
            timeline=draw(_timeline(ranks), "timeline", with_library=False),
            marks=_marks_table(ranks),
        )
    )


def _curves(ranks: Sequence[Samples]) -> Plot:
    data: list[Plot] = []
    for index, rank in enumerate(ranks):
        colour, group = _RANK_COLOURS[index % len(_RANK_COLOURS)], f"rank {rank.trace.rank}"
        for name, curve in rank.curves.items():
            steps, values = zip(*curve.points(), strict=True)
            data.append(
                {
                    "type": "scatter",
                    "mode": "lines" if len(steps) > 1 else "markers",
                    "x": steps,
                    "y": values,
                    "yaxis": "y2" if "grad_norm" in name else "y",
                    "name": _text(f"{name}, {group}"),
                    "line": {"color": colour, "width": 1.5},
                }
            )
    if marks := [(rank.trace.rank, *mark) for rank in ranks for mark in rank.marks]:
        data.append(
            {
                "type": "scatter",
                "mode": "markers",
                "x": [step for _, step, _, _ in marks],
                "y": [0] * len(marks),
                "yaxis": "y3",
                "name": "veto or trouble",
                "marker": {"color": _ALARM, "symbol": "triangle-down", "size": 11},
                "hoverinfo": "text",
                "hovertext": [
                    f"{kind} at step {step}, rank {rank}<br>{_text(text)}"
                    for rank, step, kind, text in marks
                ],
            }
        )
    layout = {
        "height": 400,
        "xaxis": {"title": {"text": "step"}, "anchor": "y2", "zeroline": False},
        "yaxis": {"title": {"text": "loss"}, "domain": [0.5, 0.93]},
        "yaxis2": {"title": {"text": "gradient norm"}, "domain": [0, 0.43]},
        "yaxis3": {"domain": [0.93, 1], "visible": False, "fixedrange": True},
    }
    return {"data": data, "layout": layout}


def _timeline(ranks: Sequence[Samples]) -> Plot:
    origin = min(rank.trace.began for rank in ranks)
    bars: defaultdict[str, list[tuple[float, float, int, str, str]]] = defaultdict(list)
    ticks, row = [], 0
    for rank in ranks:
        ticks.append(row)
        levels: dict[Span | None, int] = {}
        for span in rank.spans:
            above = span.parent
            if above is not None and above.site.kind == "default":
                above = above.parent
            levels[span] = level = levels.get(above, -1) + 1
            start = (rank.trace.began - origin) / 1e3 + span.start / 1e6
            length = rank.trace.end_of(span) - span.start
            bar = (start, length / 1e6, row + level, _text(span.site.label), _hover(span, length))
            bars[_category(span)].append(bar)
        row += max(levels.values(), default=0) + 2
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": category,
            "marker": {"color": colour, "line": _ALARM_OUTLINE if colour == _ALARM else _OUTLINE},
            "width": 0.9,
            "hoverinfo": "text",
            "textposition": "inside",
            "insidetextanchor": "start",
            "textangle": 0,
            **dict(zip(_BAR_FIELDS, zip(*bars[category], strict=True), strict=True)),
        }
        for category, colour in _SPAN_COLOURS.items()
        if bars[category]
    ]
    labels = [f"rank {rank.trace.rank} " for rank in ranks]
    layout = {
        "height": 135 + 20 * row,
        "barmode": "overlay",
        "uniformtext": {"mode": "hide", "minsize": 10},
        "legend": {"orientation": "h", "y": 1, "yanchor": "bottom"},
        "xaxis": {"title": {"text": "the host's milliseconds"}, "zeroline": False},
        "yaxis": {
            "tickvals": ticks,
            "ticktext": labels,
            "range": [row - 1, -1],
            "fixedrange": True,
        },
    }
    return {"data": data, "layout": layout}


_BAR_FIELDS = ("base", "x", "y", "text", "hovertext")


def _category(span: Span) -> str:
    site = span.site
    if span.veto or span.error:
        return "veto or error"
    if site.is_handler:
        return "handler"
    if site.kind == "stage":
        return "wait for data" if site.name == "fetch" else "stage"
    return "wait for ranks" if site.kind == "wait" else "signal"


def _hover(span: Span, length: int) -> str:
    time = duration(length) + (", unfinished" if span.end is None else "")
    lines = (str(span.site), f"step {span.step}: {time}", span.phase, span.veto, span.error)
    return "<br>".join(_text(line) for line in lines if line)


def _timeline_notes(ranks: Sequence[Samples]) -> Iterator[str]:
    yield "Drag to zoom in, and double-click to zoom out."
    if cut := [rank.spans[-1].step for rank in ranks if rank.more_spans]:
        yield f"The timeline stops at step {min(cut)}. Choose other steps with --steps."


def _marks_table(ranks: Sequence[Samples]) -> str:
    marks = sorted((step, rank.trace.rank, *rest) for rank in ranks for step, *rest in rank.marks)
    if not marks:
        return ""
    rows = ["".join(f"<td>{_text(str(cell))}</td>" for cell in mark) for mark in marks]
    more = sum(rank.more_marks for rank in ranks)
    return (
        "<h2>Vetoes and trouble</h2>\n<table><tr><th>step<th>rank<th>kind<th>what</tr>\n"
        + "".join(f"<tr>{row}</tr>\n" for row in rows)
        + f"</table>{_paragraphs([f'{more} later ones are not shown.'] if more else [])}"
    )


def _paragraphs(lines: Sequence[str]) -> str:
    return "\n".join(f"<p>{_text(line)}</p>" for line in lines)


def _text(text: str) -> str:
    """Plotly reads tags in its labels too, and decodes these entities, but not those of quotes."""
    return html.escape(printable(text), quote=False)
