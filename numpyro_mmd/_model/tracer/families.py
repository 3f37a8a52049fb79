"""Cutting an observed site's distribution into its rows' predictors and a `Family`.

A family with closed forms has its own predictors. For any other of NumPyro's, they are the
arguments of its constructor, and of those of the distributions inside it.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform

from ..._base.types import Shape
from ..._core.predictors import Eta
from ..._core.program import Conditional, Family
from ..._families.base import ClosedForm, log
from ..._jax.cache import Keyed
from . import laws, rules, sites

#: Arguments that are kept under another name.
_ATTRIBUTES = {"base_distribution": "base_dist"}
#: Arguments that say again what ``scale_tril`` does, or that no law depends on.
_LEFT_OUT = ("self", "validate_args", "covariance_matrix", "precision_matrix")


class NoPredictors(Exception):
    """The distribution cannot be built again from numbers that each row has."""


class TracedFamily(Family):
    def predictors(self, law: Any, shape: Shape) -> Eta:
        """Of a site's distribution, whose rows have this shape. The inverse of `law`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Closed(TracedFamily):
    kind: type[ClosedForm]

    @property
    def is_closed(self) -> bool:
        return True

    def predictors(self, law: Any, shape: Shape) -> Eta:
        form: Any = laws.Family(law, shape).closed_form()
        rows = form.eta[0].shape
        return Eta(*([jnp.broadcast_to(a, rows) for a in part] for part in (form.eta, form.given)))

    def law(self, eta: Eta) -> Conditional:
        return laws.Family(sites.quickened(self.kind(*eta).distribution()), eta.values[0].shape)

    def on_host(self, eta: Eta) -> ClosedForm:
        return self.kind(*eta)


class _Argument(NamedTuple):
    """An array in a `_Built`."""

    shape: Shape  #: for one row
    dtype: Any
    is_positive: bool  #: its predictor is then its log, which is often linear in theta


class _Built(NamedTuple):
    """A call, whose arguments are further calls, arrays, constants or tuples of them."""

    function: Callable[..., Any]
    arguments: tuple[tuple[str, Any], ...]


def _expanded(law: Any, batch: Shape, *, n: int) -> Any:
    return law.expand((n, *batch))


def _taken_apart(law: Any, shape: Shape) -> tuple[_Built, list[tuple[_Argument, jax.Array]]]:
    """How to build the law again, and the arrays that this takes, each (rows, entries)."""
    arrays = []

    def array(value: Any, own: int, constraint: Any = None) -> _Argument:
        """``own`` is the number of its last axes that lie within a row."""
        value = jnp.asarray(value)
        inner = ((1,) * own + value.shape)[value.ndim :]
        rows = jnp.broadcast_to(value, shape + inner).reshape(int(np.prod(shape)), -1)
        arrays.append((_Argument(inner, value.dtype, constraint is constraints.positive), rows))
        return arrays[-1][0]

    def part(value: Any, depth: int, constraint: Any = None) -> Any:
        """``depth`` is the number of a distribution's batch axes that lie within a row."""
        if isinstance(value, list | tuple):
            return tuple(part(each, depth) for each in value)
        if isinstance(value, dist.Distribution | Transform):
            return call(value, depth)
        if (
            type(value) is np.ndarray
            and value.size == 1
            and not getattr(constraint, "event_dim", 0)
        ):
            value = value.item()  # The user wrote a number, which a sampler may need to see.
        if isinstance(value, jax.Array | np.ndarray):
            return array(value, depth + getattr(constraint, "event_dim", 0), constraint)
        plain = isinstance(value, constraints.Constraint | np.number | int | float | str | None)
        if not plain or any(np.ndim(a) or isinstance(a, jax.Array) for a in jax.tree.leaves(value)):
            raise NoPredictors
        return Keyed(value, repr(value))

    def call(node: Any, depth: int) -> _Built:
        if sites.is_users(node) or isinstance(node, dist.MaskedDistribution):
            raise NoPredictors
        if isinstance(node, dist.ExpandedDistribution):
            batch = node.batch_shape[len(node.batch_shape) - depth :] if depth else ()
            return _Built(
                _expanded, (("law", call(node.base_dist, depth)), ("batch", part(batch, 0)))
            )
        found, known = [], getattr(node, "arg_constraints", {})
        for name in inspect.signature(type(node).__init__).parameters:
            if name in _LEFT_OUT:
                continue
            if not hasattr(node, attribute := _ATTRIBUTES.get(name, name)):
                raise NoPredictors
            inner = depth + getattr(node, "reinterpreted_batch_ndims", 0)
            inner += name == "component_distribution"
            inner += node.event_dim if name == "transforms" else 0
            found.append((name, part(getattr(node, attribute), inner, known.get(name))))
        return _Built(type(node), tuple(found))

    return call(rules.bare(law), 0), arrays


def arguments_of(law: Any, shape: Shape) -> list[jax.Array]:
    """The arrays that `Constructed` must be told the dependence of."""
    try:
        return [rows for _, rows in _taken_apart(law, shape)[1]]
    except (NoPredictors, NotImplementedError, ValueError):
        return []


@dataclass(frozen=True)
class Constructed(TracedFamily):
    recipe: _Built
    moves: tuple[bool, ...]  #: whether each of its arrays depends on theta

    def predictors(self, law: Any, shape: Shape) -> Eta:
        found = Eta(values := list[Any](), given := list[Any]())
        for (argument, rows), moves in zip(_taken_apart(law, shape)[1], self.moves, strict=True):
            rows = log(rows) if moves and argument.is_positive else rows.astype(float)
            (values if moves else given).extend(rows.T)
        return found

    @sites.unvalidated
    def law(self, eta: Eta) -> Conditional:
        n, moving = len(eta.values[0]), iter(self.moves)
        columns: dict[bool, Iterator[Any]] = {True: iter(eta.values), False: iter(eta.given)}

        def built(node: Any) -> Any:
            if isinstance(node, _Argument):
                moves = next(moving)
                taken = [next(columns[moves]) for _ in range(int(np.prod(node.shape)))]
                rows = jnp.stack(taken, axis=-1).reshape(n, *node.shape)
                if moves:
                    return jnp.exp(rows) if node.is_positive else rows
                return rows.astype(node.dtype)
            if isinstance(node, _Built):
                size = {"n": n} if node.function is _expanded else {}
                return node.function(**{name: built(a) for name, a in node.arguments}, **size)
            return node.value if isinstance(node, Keyed) else list(map(built, node))

        return laws.Family.on_rows(sites.quickened(built(self.recipe)), (n,))


def family_of(law: Any, shape: Shape, moves: Sequence[bool]) -> TracedFamily | None:
    """``moves`` says which of the `arguments_of` the law depend on theta."""
    if (form := laws.Family(law, shape).closed_form()) is not None:
        # A binomial's number of trials is its last argument, and no predictor of the closed form.
        trials = getattr(rules.bare(law), "total_count", None) if form.given else None
        if not (isinstance(trials, jax.Array) and moves[-1]):
            return Closed(type(form))
    if not any(moves):
        return None
    recipe, arrays = _taken_apart(law, shape)
    floats = [jnp.issubdtype(argument.dtype, jnp.floating) for argument, _ in arrays]
    if any(m and not is_float for m, is_float in zip(moves, floats, strict=True)):
        return None
    family = Constructed(recipe, tuple(moves))
    try:
        again: Any = family.law(family.predictors(law, shape))
        if not all(floats):
            again.sample(again.key(0))
    except (TypeError, ValueError, AssertionError):
        # It keeps an argument in another shape, or its sampler needs a count to be concrete.
        return None
    return family if again.law.event_shape == law.event_shape else None
