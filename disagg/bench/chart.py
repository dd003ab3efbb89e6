"""Draws the transfer benchmark: a panel for each workload, and a bar for each method."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from disagg.bench.transfer import Result

_COLOURS = {"copy": "#c4c4c4", "direct": "#1565c0"} | dict.fromkeys(("ucx", "ucx-checksum", "ucx-unmapped"), "#5e9fe0")
_BASELINE = "#e0913a"


def draw(results: Sequence[Result], captions: Mapping[str, str], title: str, path: Path) -> None:
    columns = min(2, len(captions))
    rows = -(-len(captions) // columns)
    figure = Figure(figsize=(5.2 * columns, 2.1 * rows + 0.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for index, (name, caption) in enumerate(captions.items()):
        shown = [result for result in results if result.workload == name]
        rates = [result.bytes / result.seconds / 1e9 for result in shown]
        slower = [rate - r.bytes / r.high_seconds / 1e9 for rate, r in zip(rates, shown, strict=True)]
        fastest = [result.bytes / result.low_seconds / 1e9 for result in shown]
        faster = [high - rate for rate, high in zip(rates, fastest, strict=True)]
        panel = figure.add_subplot(rows, columns, index + 1)
        colours = [_COLOURS.get(result.method, _BASELINE) for result in shown]
        bars = panel.barh([result.label for result in shown], rates, xerr=[slower, faster], color=colours)
        panel.bar_label(bars, [f"{rate:,.1f}" for rate in rates], padding=3, fontsize=9)
        panel.set_title(caption, fontsize=10, loc="left", parse_math=False)
        panel.set_xlabel("GB/s")
        panel.set_xlim(0, 1.22 * max(fastest))
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
