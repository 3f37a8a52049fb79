"""What the user is told of the suspect intervals."""

from typing import NamedTuple

import numpy as np

from ..._base.status import Verdict, passed
from ..._objective.tuning import MANY_SET_ASIDE

#: How the name of an axis begins if it is no one covariate. Its values are robust deviations.
COMBINATION = "a combination of"


class Suspect(NamedTuple):
    """A line of `Fit.suspect_covariates`."""

    covariate: str
    lower: float
    upper: float
    rows: int
    set_aside: bool
    #: The largest change of an estimate under the opposite decision, in its errors. That takes a
    #: fit, so it is found on first use.
    shift: float = np.nan

    def __str__(self) -> str:
        combined = self.covariate.startswith(COMBINATION)
        low, high = (f"{end:.{3 if combined else 6}g}" for end in (self.lower, self.upper))
        where = f"at {low}" if low == high else f"from {low} to {high}"
        where += " deviations" * combined
        return f"{self.covariate}: {self.rows} row{'s' * (self.rows != 1)} {where}"


class Report(NamedTuple):
    suspects: tuple[Suspect, ...] = ()
    remarks: tuple[str, ...] = ()
    alarming: bool = False
    rows: tuple[np.ndarray, ...] = ()  #: of each suspect, as positions in a flattened (n, T)

    def __add__(self, other: "Report") -> "Report":  # type: ignore[override]
        return Report(
            self.suspects + other.suspects,
            self.remarks + other.remarks,
            self.alarming or other.alarming,
            self.rows + other.rows,
        )

    def verdict(self, weights: np.ndarray, counts: np.ndarray) -> Verdict:
        """``weights`` (n, T) are 0 where a row was set aside."""
        lines = [
            f"{s} {'was' if s.rows == 1 else 'were'} set aside."
            for s in self.suspects
            if s.set_aside
        ]
        share = 1 - np.average(weights, 0, counts).min()
        if many := share > MANY_SET_ASIDE:
            lines.append(
                f"In all, {share:.0%} of the rows were set aside for their covariates. Check those "
                'values, or pass screening="off" if they are right.'
            )
        text = "\n".join([*lines, *self.remarks])
        return Verdict("failed", text) if many or self.alarming else passed(text)
