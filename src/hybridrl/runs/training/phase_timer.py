"""The seconds that a run spends in each phase."""

import contextlib
import time
from collections.abc import Iterator

PHASES = ("collecting", "learning", "verifying", "saving")


class PhaseTimer:
    """Time outside every phase counts as starting: imports, loading the dataset, building environments."""

    def __init__(self) -> None:
        self._start_time = time.perf_counter()
        self._previous_seconds = 0.0
        self._phases = dict.fromkeys(PHASES, 0.0)

    @property
    def seconds(self) -> float:
        return self._previous_seconds + time.perf_counter() - self._start_time

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self._phases[name] += time.perf_counter() - start_time

    def get_seconds_by_phase(self) -> dict[str, float]:
        return {"starting": self.seconds - sum(self._phases.values())} | self._phases

    def add_previous(self, by_phase: dict[str, float]) -> None:
        self._previous_seconds += sum(by_phase.values())
        self._phases = {name: seconds + by_phase[name] for name, seconds in self._phases.items()}
