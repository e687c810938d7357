"""The figures as a table and as a chart."""

from dataclasses import dataclass
from pathlib import Path


@dataclass
class Row:
    work: str
    target: float
    figures: dict[str, float]  # the target is for the first
    at_most: bool = False

    @property
    def figure(self) -> float:
        return next(iter(self.figures.values()))

    @property
    def met(self) -> bool:
        return self.figure <= self.target if self.at_most else self.figure >= self.target


def print_table(rows: list[Row], variants: list[str]) -> None:
    variants = [variant for variant in variants if any(variant in row.figures for row in rows)]
    lines = [["Work", "Target", "Met", *variants], ["---"] * (3 + len(variants))]
    for row in rows:
        figures = [f"{row.figures[variant]:.2f}" if variant in row.figures else "" for variant in variants]
        lines.append([row.work, f"{'≤' if row.at_most else '≥'} {row.target:g}", "yes" if row.met else "no", *figures])
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def draw_chart(rows: list[Row], path: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(9, 1.4 + 0.4 * len(rows)), layout="constrained")
    names = [row.work + (" (less is better)" if row.at_most else "") for row in rows]
    axes.barh(names, [row.figure for row in rows], color=["C0" if row.met else "C1" for row in rows], height=0.6)
    axes.plot([row.target for row in rows], names, "k|", markersize=18, markeredgewidth=2, label="target")
    for name, row in zip(names, rows, strict=True):
        axes.annotate(f"  {row.figure:.2f}", (max(row.figure, row.target), name), verticalalignment="center")
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(xlabel="ratio; orange misses its target")
    axes.legend(loc="lower right")
    figure.savefig(path)
