"""Every trial's figures, and the conditions under which they were taken."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

Figures = dict[str, float]


@dataclass
class Results:
    machine: str
    scale: float = 1.0
    overrides: dict[str, dict[str, object]] = field(default_factory=dict)
    # By workload, then by system, in the order taken.
    trials: dict[str, dict[str, list[Figures]]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    def add(self, workload: str, system: str, figures: Figures) -> None:
        self.trials.setdefault(workload, {}).setdefault(system, []).append(figures)

    def of(self, workload: str, system: str) -> list[Figures]:
        return self.trials.get(workload, {}).get(system, [])

    def values(self, workload: str, system: str, figure: str) -> list[float]:
        return [trial[figure] for trial in self.of(workload, system) if figure in trial]

    def median(self, workload: str, system: str, figure: str) -> float | None:
        values = self.values(workload, system, figure)
        return statistics.median(values) if values else None
