"""What a fit is made from: a NumPyro model or a `Simulator`."""

import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

from .._base.types import Arguments
from .._core.data import Data
from .._core.program import Program
from . import new_rows
from .arguments import by_name
from .columns import columns_of
from .formula.model import Regression
from .formula.program import bind_regression
from .frames import check_indexes
from .simulator import Simulator, bind_simulator, simulator_arguments
from .tracer import TracedSimulator
from .tracer.binding import bind

Model = Callable[..., Any] | Simulator


def undecorated(model: Model) -> Model:
    """The function inside `robust`. Handlers copy attributes, so check that this is its own."""
    decorated, original = getattr(model, "undecorated", (None, model))
    return original if decorated is model else model


@dataclass(frozen=True, eq=False)
class Source:
    model: Model
    marginalize: Collection[str] | None = None
    use_priors: bool = True
    weighting: str = "frequency"

    def bind(self, arguments: Arguments) -> tuple[Program, Data]:
        program, data = self._bound(arguments)
        data = replace(data, columns=columns_of(self.named(arguments), data))
        data = self.model.described(data) if isinstance(self.model, Regression) else data
        return program, data.as_a_survey() if self.weighting == "sampling" else data

    def _bound(self, arguments: Arguments) -> tuple[Program, Data]:
        model = self.model
        check_indexes(self.named(arguments))
        if isinstance(model, Regression) and not self.marginalize:
            return bind_regression(model, arguments, use_priors=self.use_priors)
        if not isinstance(model, Simulator):
            return bind(model, arguments, self.marginalize, use_priors=self.use_priors)
        X, y = simulator_arguments(arguments)
        if isinstance(model, TracedSimulator):
            traced: Arguments = ((X, y), {})
            return bind(model.conditioned, traced, model.marginalize, use_priors=self.use_priors)
        return bind_simulator(model, X, y, use_priors=self.use_priors)

    def like(self, program: Program) -> "Source":
        """For new rows. Effects must not pass for noise if there happen to be as many as rows."""
        return replace(self, marginalize=getattr(program, "noise", None))

    def for_prediction(self, arguments: Arguments) -> Arguments:
        """A simulator's prediction needs X alone."""
        if not isinstance(self.model, Simulator):
            return arguments
        X = arguments[0][0] if arguments[0] else arguments[1]["X"]
        return (X, None), {}

    @property
    def _signature(self) -> Callable[..., Any]:
        return (lambda X, y: None) if isinstance(self.model, Simulator) else self.model

    def matched(self, program: Program, fitted: Arguments, new: Arguments) -> Arguments:
        """New arguments, with the columns of their frames in the order that was fitted."""
        return new_rows.matched(self._signature, fitted, new, by_position=program.reads_matrices)

    def doubled(self, fitted: Arguments, new: Arguments, num_rows: int) -> Arguments | None:
        return new_rows.doubled(self._signature, fitted, new, num_rows)

    def in_blocks(
        self, fitted: Arguments, new: Arguments, n: int, size: int
    ) -> Iterator[Arguments]:
        return new_rows.in_blocks(self._signature, fitted, new, n, size)

    def named(self, arguments: Arguments) -> dict[str, Any]:
        """The arguments under the names that the model gives them."""
        if isinstance(self.model, Simulator):
            return dict(zip("Xy", simulator_arguments(arguments), strict=True))
        return by_name(self.model, *arguments)

    def __reduce__(self) -> tuple:
        """A function is pickled by its name, which a decorator may have taken over."""
        module = sys.modules.get(getattr(self.model, "__module__", ""))
        named: Any = getattr(module, getattr(self.model, "__qualname__", ""), None)
        model = named if undecorated(named) is self.model else self.model
        return _restored, (model, self.marginalize, self.use_priors, self.weighting)


def _restored(model: Model, *settings: Any) -> Source:
    return Source(undecorated(model), *settings)
