"""Show a run's progress on standard error: a live bar in a terminal, a line for each evaluation elsewhere."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from hybridrl.runs.training.callbacks import Callback, FunctionCallback


@contextlib.contextmanager
def show_progress(steps: int) -> Iterator[Callback]:
    """Yield the callback that updates the display, for a run of `steps` online steps."""
    if not sys.stderr.isatty():
        yield FunctionCallback(_print_line)
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    columns = (BarColumn(20), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("starting", total=steps or None)
        yield FunctionCallback(
            lambda metrics, _: bar.update(
                task, completed=metrics["online_steps"], description=_format_row(metrics)
            )
        )


def _print_line(metrics: dict[str, Any], _: Any) -> None:
    with contextlib.suppress(BrokenPipeError):  # Training continues after the reader has closed the pipe.
        print(_format_row(metrics), file=sys.stderr)


def _format_row(metrics: dict[str, Any]) -> str:
    text = f"step {metrics['online_steps']:>7,} of {metrics['total_steps']:>7,} in total"
    if "return_mean" in metrics:
        text += f"  return {metrics['return_mean']:>9.4g} over {metrics['episodes']} episodes"
    if "success_rate" in metrics:
        text += f"  success {metrics['success_rate']:.0%}"
    if "cost_mean" in metrics:
        text += f"  cost {metrics['cost_mean']:.3g}"
    return text
