"""A comparison's figures, as PNG and PDF."""

import io

from matplotlib.figure import Figure

from reflectgym.evaluation.compare.tables import Comparison
from reflectgym.evaluation.report.curves import curve, rl_log

_AXIS_LABELS = {"episodes": "Episodes of RL", "tokens": "Sampled tokens", "time": "Seconds of RL"}


def plot_files(comparison: Comparison, axis: str) -> dict[str, bytes | None]:
    """Each file's content by its name. It is None where there is nothing to draw."""
    figures = {"scores": _scores(comparison), "curves": _curves(comparison, axis)}
    return {
        f"{name}.{form}": _drawn(figure, form) if figure else None
        for name, figure in figures.items()
        for form in ("png", "pdf")
    }


def _drawn(figure: Figure, form: str) -> bytes:
    figure.savefig(content := io.BytesIO(), format=form, dpi=160)
    return content.getvalue()


def _scores(comparison: Comparison) -> Figure:
    figure = Figure((7, 1.2 + 0.3 * len(comparison.methods)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, name, title in zip(panels, ("mean", "iqm"), ("Mean", "Interquartile mean"), strict=True):
        for row, method in enumerate(comparison.methods):
            estimate = getattr(method, name)
            panel.hlines(row, estimate.low, estimate.high, f"C{row}", linewidth=6, alpha=0.5)
            panel.plot(estimate.value, row, "k|")
        panel.set(title=title, xlabel=comparison.metric, ylim=(len(comparison.methods) - 0.5, -0.5))
    labels = [f"{_plain(one.label)} (n={one.n}, {one.errors} errors)" for one in comparison.methods]
    panels[0].set_yticks(range(len(comparison.methods)), labels)
    if comparison.left_out:
        figure.supxlabel(f"Runs left out, with no score: {len(comparison.left_out)}", fontsize="small")
    return figure


def _curves(comparison: Comparison, axis: str) -> Figure | None:
    figure = Figure((7, 4), layout="constrained")
    panel = figure.subplots()
    for row, method in enumerate(comparison.methods):
        if line := curve([rl_log(run.folder) for run in method.runs], comparison.metric, axis):
            panel.plot(
                line.x, line.y, "--" if row >= 10 else "-", color=f"C{row}", label=_plain(method.label)
            )
            panel.fill_between(line.x, line.low, line.high, color=f"C{row}", alpha=0.12, linewidth=0)
    if not panel.lines:
        return None
    panel.set(xlabel=_AXIS_LABELS[axis], ylabel=f"{comparison.metric} of the sampled episodes")
    figure.legend(
        panel.lines, [str(line.get_label()) for line in panel.lines], loc="outside right upper", frameon=False
    )
    return figure


def _plain(label: str) -> str:
    """Escape dollar signs, between which Matplotlib would read mathematics."""
    return label.replace("$", r"\$")
