"""A model whose parameters are all estimated together, from its density or its paths."""

from dataclasses import dataclass, replace

import numpy as np

from ._objective import routes
from ._objective.context import RunContext
from ._simulation import model as emulation
from ._stages import start
from ._stages.state import FitState, Model


@dataclass(frozen=True, eq=False, kw_only=True)
class Flat(Model):
    def started(self, context: RunContext) -> tuple[Model, np.ndarray]:
        routes.candidates(self.problem, context.options.kernel, context.options.gradient)
        return self, start.search(self.problem, context)

    def instead(self, state: FitState, error: Exception | None) -> FitState | None:
        """Differences of the draws serve where no other gradient is unbiased."""
        if isinstance(error, routes.NoRoute) and emulation.is_possible(self.problem):
            return replace(
                state, model=emulation.Simulated(problem=self.problem, plain=self.problem)
            )
        return None
