"""The performance page's chart: a bar for each class, on a scale where the best peer is 1."""

import math

import matplotlib
from benchmarks.gpu import CAP, capped_mean
from matplotlib.figure import Figure
from matplotlib.patches import Patch

WIN, LOSS, INK = "#7db4e0", "#f0a070", "#24292f"
LEAST = 0.25
TICKS = [LEAST, 0.5, 1, 2, 5, 10, CAP]

# Text stays text, and the same figures give the same file.
STYLE = {"font.size": 9, "font.sans-serif": ["DejaVu Sans"], "svg.fonttype": "none", "svg.hashsalt": "ckarray"}


@matplotlib.rc_context(STYLE)
def draw(classes, card, path):
    """`classes` has the rows of each. The ground is opaque, so that a dark page shows the chart too."""
    places = range(len(classes))
    means = [capped_mean(row.speed_up for row in rows) for rows in classes.values()]
    floors = [capped_mean(row.peer / row.floor for row in rows) for rows in classes.values()]
    dots = [(min(max(row.speed_up, LEAST), CAP), place) for place, rows in enumerate(classes.values()) for row in rows]

    figure = Figure(figsize=(7.6, 1 + 0.24 * len(classes)), facecolor="white", layout="constrained")
    axes = figure.subplots()
    colours = [WIN if mean >= 1 else LOSS for mean in means]
    axes.barh(places, [mean - 1 for mean in means], left=1, height=0.7, color=colours)
    marks = {
        "ckarray, mean": Patch(color=WIN),
        "each problem": axes.plot(*zip(*dots, strict=True), ".", color=INK, markersize=3.5, alpha=0.6)[0],
        "best peer": axes.axvline(1, color=INK, linewidth=1),
    }
    if not any(map(math.isnan, floors)):  # whole jobs have none
        (marks["the hardware's floor"],) = axes.plot(floors, places, "|", color="#c0262c", markersize=11, mew=2)
    figure.legend(marks.values(), marks, loc="outside upper center", ncols=len(marks), frameon=False)

    axes.set(xscale="log", xlim=(LEAST / 1.1, CAP * 1.1), ylim=(len(classes) - 0.4, -0.6), axisbelow=True)
    axes.set_xlabel(f"Speed-up over the best peer on an {card}")
    axes.set_xticks(TICKS, [f"≤{LEAST}×", *(f"{tick}×" for tick in TICKS[1:-1]), f"≥{CAP}×"])
    axes.set_yticks(places, classes)
    values = axes.secondary_yaxis("right")
    values.set_yticks(places, [f"{mean:.2f}×" for mean in means])
    for each in (axes, values):
        each.tick_params(which="both", length=0)
        each.spines[:].set_visible(False)
    axes.grid(axis="x", color="#dddddd")
    figure.savefig(path, metadata={"Date": None, "Creator": None})
