"""A fit applied to other arguments: predictions, means and scores."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from .._arrays import frozen
from .._base.errors import listing, warn
from .._base.types import Arguments, Kernel, Params
from .._core.data import Data
from .._core.program import Program
from .._inference import draws
from .._inference.new_groups import extends, with_new_groups
from .._inference.score import Scorer
from .._model.arguments import as_arrays, is_numeric_list, ordered
from .._model.frames import check_indexes
from .._objective.algebra import make_problem
from .._record import FitRecord
from .._series import source_of

#: An array in the shape of the rows or, for several observed sites, a dict of them. A formula's
#: fit gives a Series.
ByRow: TypeAlias = np.ndarray | pd.Series | dict[str, np.ndarray]

#: Means are found for this many rows at a time, which bounds the memory of any draws behind them.
_BLOCK = 2**16


def by_site(arrays: Params) -> ByRow:
    found = {site: frozen(array) for site, array in arrays.items()}
    return found if len(found) > 1 else found.popitem()[1]


def by_response(program: Program, data: Data, columns: Sequence[np.ndarray]) -> ByRow:
    return by_site({
        site: column.reshape(shape)
        for response, shape, column in zip(program.responses, data.shapes, columns, strict=True)
        for site in response.sites
    })  # fmt: skip


def _prepared(record: FitRecord, arguments: Arguments) -> Arguments:
    source, program = record.source, record.fitted.problem.space.program
    arguments = source.for_prediction(source.matched(program, record.arguments, arguments))
    check_indexes(source.named(arguments))
    return with_cleaned_past(record, arguments)


def with_cleaned_past(record: FitRecord, arguments: Arguments) -> Arguments:
    """A series that begins with the fitted one feeds the state as it did in the fit."""
    if record.settings.cleaned is None or not (
        source := source_of(problem := record.fitted.problem)
    ):
        return arguments
    raw, cleaned = (
        jax.tree.leaves(a)[source.leaf] for a in (problem.data.given, problem.data.inputs)
    )

    def change(leaf: Any) -> Any:
        array = as_arrays(leaf)
        if not isinstance(array, np.ndarray) or array.ndim != 1:
            return leaf
        if not np.array_equal(array[: len(raw)], raw, equal_nan=True):
            return leaf
        found = np.append(np.where(np.isnan(raw), raw, cleaned), array[len(raw) :])
        return jnp.asarray(found) if isinstance(leaf, jax.Array) else found

    return jax.tree.map(change, ordered(arguments), is_leaf=is_numeric_list)


def predictions(
    record: FitRecord, key: jax.Array, arguments: Arguments, samples: Mapping[str, Any], count: int
) -> Params:
    program = record.fitted.problem.space.program
    if missing := record.params.keys() - samples.keys() - program.sampled:
        raise ValueError(f"posterior_samples lacks {listing(sorted(missing))}.")
    params = {name: samples[name] for name in record.params if name in samples}
    count = len(jax.tree.leaves(params)[0]) if params else count
    return draws.predictions(
        program, _prepared(record, arguments), params, key, count, deterministic=True
    )


def means(record: FitRecord, arguments: Arguments) -> ByRow:
    problem, source = record.fitted.problem, record.source
    blocks: Any = [_prepared(record, arguments)]
    if problem.data.sliceable:
        blocks = source.in_blocks(record.arguments, blocks[0], problem.data.num_rows, _BLOCK)
    parts = [draws.means(problem.space.program, block, record.params) for block in blocks]
    found = parts[0] if len(parts) == 1 else jax.tree.map(lambda *p: np.concatenate(p), *parts)
    if undefined := [site for site, values in found.items() if not np.isfinite(values).any()]:
        warn(
            f"The fitted law of {listing(map(repr, undefined))} has no finite mean. Take the "
            "median of fit.predict's draws instead."
        )
    return by_site(found)


def scores(record: FitRecord, key: jax.Array, arguments: Arguments, kernel: Kernel) -> ByRow:
    source, fitted, before = record.source, record.fitted, record.fitted.problem.space.program
    new = source.matched(before, record.arguments, arguments)
    twice = source.doubled(record.arguments, new, fitted.problem.data.num_rows)
    program, data = source.like(before).bind(twice or new)
    if not extends(before, program) or len(program.responses) != len(before.responses):
        raise ValueError(
            "With these arguments the model has other parameters or observed sites than it was "
            "fitted with. Pass the number of groups as an argument."
        )
    if program.layout == before.layout:
        problem = make_problem(program, data)
        theta = problem.space.unconstrain(record.params, fitted.estimate.theta, check=False)
    else:
        problem, theta = with_new_groups(before, record.params, program, data)
    found = Scorer.of(problem, theta, fitted, kernel)(theta, key, np.arange(data.num_rows))
    columns = [found[: 1 if twice else len(y), t] for t, y in enumerate(data.y)]
    data = replace(data, shapes=((1,),) * len(columns)) if twice else data
    return by_response(program, data, columns)
