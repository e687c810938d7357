"""The figures as a table and as a chart."""

from dataclasses import dataclass
from pathlib import Path


@dataclass
class Row:
    work: str
    figures: dict[str, float]  # the chart shows the first
    target: float | None = None
    judged: str = ""  # which of the figures the target is for
    at_most: bool = False

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        figure = self.figures[self.judged]
        met = figure <= self.target if self.at_most else figure >= self.target
        return f"{'≤' if self.at_most else '≥'} {self.target:g} ({self.judged}): {'met' if met else 'missed'}"


def print_table(rows: list[Row]) -> None:
    columns = list(dict.fromkeys(name for row in rows for name in row.figures))
    lines = [["Work", *columns, "Target"], ["---"] * (2 + len(columns))]
    for row in rows:
        figures = [f"{row.figures[name]:.2f}" if name in row.figures else "" for name in columns]
        lines.append([row.work, *figures, row.verdict])
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def draw_chart(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 1.4 + 0.4 * len(rows)), layout="constrained")
    names = [row.work + (" (less is better)" if row.at_most else "") for row in rows]
    axes.bar_label(axes.barh(names, [next(iter(row.figures.values())) for row in rows], height=0.6), fmt=" %.2f")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="ratio")
    figure.savefig(path)
