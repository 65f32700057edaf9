"""What a fine-tuning run measured, as JSON and as a plot."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxq.calibration.plot import Line, log_plot
from jaxq.formats.files import write_json

_MOST_POINTS = 50


@dataclass(frozen=True, kw_only=True)
class Report:
    """Losses are in nats for a learned token: those of each step, and the held-out ones by step."""

    settings: Mapping[str, Any]
    rows: Mapping[str, int]
    training_loss: list[float]
    held_out_loss: Mapping[int, float]
    seconds: float

    def as_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def write(self, path: Path) -> None:
        """The JSON at `path`, and the plot beside it, in which neighbouring steps are averaged."""
        points = np.array(list(enumerate(self.training_loss, 1))).reshape(-1, 2)
        means = [tuple(run.mean(0).tolist()) for run in np.array_split(points, _MOST_POINTS) if len(run)]
        lines = [Line("training", means), Line("held out", list(self.held_out_loss.items()))]
        write_json(path, self.as_json())
        path.with_suffix(".svg").write_text(log_plot(lines, "step", "loss"), encoding="utf-8")
