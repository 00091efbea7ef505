"""The result, output directory and figure style that multi-run experiments share.

An experiment is written as:

    def run(out, settings, progress):
        config = prepare_experiment(Config, settings, out)
        table = [measure(size) for size in track_progress(config.sizes, progress)]
        return Findings("name", config, table, {"slope": slope}, partial(_draw_figure, table)).save(out)
"""

import csv
import functools
import io
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from annotated_types import Predicate

from hybridrl.comparisons.fingerprint import to_json_value
from hybridrl.core.errors import InputError, create_missing_extra_error
from hybridrl.core.output_files import write_atomically
from hybridrl.core.settings import build_config, get_setting_names, validate_setting_names
from hybridrl.runs.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.figure

# Aliases are evaluated lazily, so annotating with them does not need the plot extra.
type Axes = matplotlib.axes.Axes
type Figure = matplotlib.figure.Figure

FINDINGS_FORMAT = 1
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Colorblind-safe.
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "0.45", "linestyle": "--", "linewidth": 1}

OutputDirectory = str | os.PathLike[str] | None


def _has_two_or_more_ascending(sizes: Sequence[int]) -> bool:
    return len(sizes) > 1 and list(sizes) == sorted(set(sizes))


Sizes = Predicate(_has_two_or_more_ascending)  # For a setting that a slope is fitted over.


@dataclass(frozen=True)
class Findings:
    """The result of a multi-run experiment.

    Args:
        experiment: The experiment's name.
        config: The dataclass of its settings.
        table: The measurements, as rows with the same keys.
        summary: The values fitted to or selected from `table`.
        draw_figure: Draws `figure`.
        folder: The output directory, once saved.
    """

    experiment: str
    config: Any
    table: list[dict[str, Any]] = field(repr=False)
    summary: dict[str, Any]
    draw_figure: Callable[[], Figure] = field(repr=False)
    folder: Path | None = None

    @functools.cached_property
    def figure(self) -> Figure:
        """The Matplotlib figure, drawn on first access. It requires the `plot` extra."""
        return self.draw_figure()

    def save(self, out: OutputDirectory) -> Self:
        """Write `figure.png`, `table.csv` and lastly `summary.json` to the directory `out`, unless it is
        None.
        """
        if out is None:
            return self
        table = io.StringIO()
        writer = csv.DictWriter(table, self.table[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(self.table)
        header = {"format_version": FINDINGS_FORMAT, "experiment": self.experiment}
        summary = to_json_value(header | {"settings": asdict(self.config)} | self.summary)
        files = {
            "table.csv": table.getvalue().encode(),
            "summary.json": (json.dumps(summary, indent=2) + "\n").encode(),
        }
        if existing := [name for name in ("figure.png", *files) if Path(out, name).exists()]:
            raise InputError(f"'{Path(out, existing[0])}' already exists and is never overwritten.")
        save_figure(lambda: self.figure, out, "move table.csv and summary.json away and repeat the command")
        for name, content in files.items():
            write_atomically(Path(out, name), content)
        return replace(self, folder=Path(out))

    def __str__(self) -> str:
        columns = [_format_column(name, [row[name] for row in self.table]) for name in self.table[0]]
        lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
        lines += ["", *(f"{name}: {_format_cell(value)}" for name, value in self.summary.items())]
        if self.folder is not None:
            lines.append(f"The results are in {self.folder}.")
        return "\n".join(lines)


def prepare_experiment[T](
    config_type: type[T], settings: Mapping[str, Any], out: OutputDirectory, resumable: str | None = None
) -> T:
    """Validate the settings and create the output directory, so that errors come before the computation.

    Args:
        config_type: The dataclass of the experiment's settings.
        settings: The values that override its defaults.
        out: The output directory, which must be new or empty, or None.
        resumable: The name of an entry with partial results, which `out` may contain as its only entry.
    """
    validate_setting_names(settings, get_setting_names(config_type))
    config = build_config(config_type, settings)
    if out is not None:
        if [entry.name for entry in Path(out).glob("*")] != [resumable]:
            RunDirectory(out).validate_unused()
        try:
            Path(out).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create the output directory '{out}': {error.strerror}.") from error
    return config


def track_progress[T](jobs: Sequence[T], progress: bool) -> Iterable[T]:
    """Iterate over `jobs`, with a progress bar if `progress` is set and standard error is a terminal."""
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    is_visible = progress and console.is_terminal
    return track(jobs, "Running", console=console, transient=True) if is_visible else jobs


def create_figure(*titles: str) -> tuple[Figure, list[Axes]]:
    """Create one panel for each title, side by side. Pyplot is not used, so no global state changes."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise create_missing_extra_error("Drawing a figure", "plot") from error

    figure = Figure(figsize=(4.8 * len(titles), 4), layout="constrained")
    panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_prop_cycle(color=COLORS)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
    return figure, panels


def save_figure(draw_figure: Callable[[], Figure], directory: str | os.PathLike[str], retry: str) -> None:
    """Write `figure.png`. Without Matplotlib, log a warning instead, so that the results are still saved.

    Args:
        draw_figure: Returns the figure.
        directory: The output directory.
        retry: What the user must do to get the figure after installing Matplotlib.
    """
    try:
        figure = draw_figure()
    except InputError as error:
        logging.getLogger("hybridrl").warning(f"figure.png was not written. {error}\nThen {retry}.")
        return
    figure.savefig(image := io.BytesIO(), format="png", dpi=150)
    write_atomically(Path(directory, "figure.png"), image.getvalue())


def draw_runs(axes: Axes, x: Any, runs: np.ndarray, **style: Any) -> None:
    """Draw the mean of the rows of `runs` as a line, and their range as a band."""
    (line,) = axes.plot(x, runs.mean(0), **style)
    axes.fill_between(x, runs.min(0), runs.max(0), color=line.get_color(), alpha=0.15, linewidth=0)


def format_slope_label(label: str, slope: float | None) -> str:
    return label if slope is None else f"{label}, slope {slope:.2f}"


def fit_log_slope(sizes: Any, values: Any) -> float | None:
    """Return the least-squares k in value ∝ size^k, or None if a value is not positive."""
    if np.min(values) <= 0:
        return None
    return float(np.polyfit(np.log(sizes), np.log(values), 1)[0])


def _format_cell(value: Any) -> str:
    if isinstance(value, float | np.floating):
        return f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e9 else f"{value:.4g}"
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_format_cell(item)}" for name, item in value.items())
    return "-" if value is None else str(value)


def _format_column(name: str, values: list[Any]) -> list[str]:
    cells = [name, *map(_format_cell, values)]
    align = str.ljust if any(isinstance(value, str) for value in values) else str.rjust
    return [align(cell, max(map(len, cells))) for cell in cells]
