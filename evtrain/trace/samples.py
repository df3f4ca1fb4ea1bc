"""A sample of a rank's trace that is small enough for a page to draw."""

import math
from collections import defaultdict

from evtrain.trace.reader import RankTrace, author
from evtrain.trace.spans import Span

MOST_BUCKETS = 1000
MOST_MARKS = 500
Point = tuple[int, float]


class Curve:
    """The lowest and highest point of each run of steps, so that thinning loses no spike."""

    def __init__(self) -> None:
        self._width = 1
        self._buckets: dict[int, list[Point]] = {}

    def add(self, step: int, value: float) -> None:
        """Take a finite value."""
        self._keep((step, value))
        while len(self._buckets) > MOST_BUCKETS:
            points, self._buckets = self.points(), {}
            self._width *= 2
            for point in points:
                self._keep(point)

    def points(self) -> list[Point]:
        """Those that are kept, by step."""
        return sorted({point for bucket in self._buckets.values() for point in bucket})

    def _keep(self, point: Point) -> None:
        bucket = self._buckets.setdefault(point[0] // self._width, [point, point])
        if point[1] < bucket[0][1]:
            bucket[0] = point
        if point[1] > bucket[1][1]:
            bucket[1] = point


class Samples:
    """Curves over all steps, the first marks, and the first `most_spans` spans of `steps`."""

    def __init__(self, trace: RankTrace, steps: range, most_spans: int) -> None:
        self.trace = trace
        self.curves: defaultdict[str, Curve] = defaultdict(Curve)
        self.marks: list[tuple[int, str, str]] = []  # step, kind and text
        self.spans: list[Span] = []
        self.more_marks = self.more_spans = 0
        for kind, span, record in trace.walk():
            if kind == "in" and span and span.step in steps and span.site.kind != "default":
                if len(self.spans) < most_spans:
                    self.spans.append(span)
                else:
                    self.more_spans += 1
            elif kind == "metrics":
                for name, value in record[kind].items():
                    if math.isfinite(float(value)):
                        self.curves[name].add(record["step"], value)
            elif kind == "veto":
                self._mark(record["step"], "veto", f"{author(span)}: {record[kind]}")
            elif kind in ("nan", "hang", "failure"):
                self._mark(record["step"], kind, record[kind])

    def _mark(self, step: int, kind: str, text: str) -> None:
        if len(self.marks) < MOST_MARKS:
            self.marks.append((step, kind, text))
        else:
            self.more_marks += 1
