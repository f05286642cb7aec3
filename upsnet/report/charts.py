"""The geometry of a line chart, in the units of its SVG view box."""

import math
from dataclasses import dataclass

import numpy as np

HEIGHT = 190
LEFT, RIGHT, TOP, BOTTOM = 50, 16, 10, 24  # margins
MOST_POINTS = 400  # a longer series is averaged down to this, so the page's size does not grow with the run
FEW_POINTS = 30  # up to this many are drawn as dots too, and not smoothed


@dataclass(frozen=True)
class LineChart:
    title: str
    last: str  # the newest value
    width: int
    line: str  # the `points` of a polyline
    raw: str  # the same before smoothing, or empty
    dots: list[tuple[float, float]]
    marks: list[int]  # x of the steps where something went wrong
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    height: int = HEIGHT
    left: int = LEFT
    top: int = TOP

    @property
    def right(self) -> int:
        return self.width - RIGHT

    @property
    def bottom(self) -> int:
        return self.height - BOTTOM


def line_chart(
    title: str, series: list[tuple[float, float]], width: int, smooth: bool = False, marks: list[float] | None = None
) -> LineChart:
    """Lay out a chart of at least one finite (step, value) pair. The value axis starts at zero."""
    points = np.array(series, np.float64)
    if len(points) > MOST_POINTS:
        points = np.stack([part.mean(0) for part in np.array_split(points, MOST_POINTS)])
    steps, values = points.T
    smooth = smooth and len(points) > FEW_POINTS
    # The first losses, or one spike, would flatten all the rest.
    ceiling = min(values.max(), 1.5 * np.quantile(values, 0.95)) if smooth else values.max()
    last_step = max([series[-1][0], 1, *(marks or [])])
    y_step = _round_step(ceiling / 4 if ceiling > 0 else 1)
    y_count = max(1, math.ceil(ceiling / y_step - 1e-9))
    x_step = max(1, _round_step(last_step * 70 / width))

    def x(step: float) -> float:
        return round(LEFT + (width - LEFT - RIGHT) * float(step) / last_step, 1)

    def y(value: float) -> float:
        return round(HEIGHT - BOTTOM - (HEIGHT - BOTTOM - TOP) * min(max(float(value) / y_step / y_count, 0), 1), 1)

    def polyline(heights: np.ndarray) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in zip(steps, heights, strict=True))

    return LineChart(
        title=title,
        last=_number(series[-1][1], digits=4),
        width=width,
        line=polyline(_moving_mean(values) if smooth else values),
        raw=polyline(values) if smooth else "",
        dots=[(x(step), y(value)) for step, value in points] if len(points) <= FEW_POINTS else [],
        marks=sorted({round(x(step)) for step in marks or []}),
        x_ticks=[(x(n * x_step), _number(n * x_step)) for n in range(int(last_step / x_step) + 1)],
        y_ticks=[(y(n * y_step), _number(n * y_step)) for n in range(y_count + 1)],
    )


def _moving_mean(values: np.ndarray) -> np.ndarray:
    reach = max(1, len(values) // 40)
    return np.array([values[max(0, n - min(n, reach)) : n + min(n, reach) + 1].mean() for n in range(len(values))])


def _round_step(least: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10(least))
    return next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= least * (1 - 1e-9))


def _number(value: float, digits: int = 3) -> str:
    if 1e3 <= value < 1e7:
        return f"{value / 1000:.4g}k"
    if 0 < value < 1e-3:
        return np.format_float_scientific(value, 1, trim="-", exp_digits=1)
    return f"{value:.{digits}g}"
