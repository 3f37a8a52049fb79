"""A NumPyro model with the form of its arguments, and a fingerprint of what it computes."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.types import Arguments, Inputs, Params
from ..._jax.fingerprint import Fingerprint, abstract
from ..._jax.internals import FACTORISATIONS, GATHER, SCAN
from ..._jax.keys import seeded_key
from ..._jax.precision import is_first_run
from ..arguments import FORMS, NEEDS_CONCRETE, Form, Template, by_name, explain
from ..sizes import at_probe_size
from . import sites
from .contents import fingerprint_of
from .sites import Site, Trace

_Result = TypeVar("_Result")
#: Rows of a matrix whose factorisation jaxlib may spread over its threads.
_LARGE_MATRIX = 16


@dataclass(frozen=True)
class Call:
    """Equal calls compute the same thing."""

    model: Callable[..., Any] = field(compare=False)
    template: Template
    fingerprint: Fingerprint = Fingerprint((), "", ())
    #: The abstract inputs that the fingerprint was taken on.
    shapes: Inputs = Inputs((), ())

    @cached_property
    def gathers(self) -> bool:
        """Whether the model indexes anything by an array."""
        return GATHER in (token for token in self.fingerprint.tokens if isinstance(token, str))

    @cached_property
    def factorises(self) -> bool:
        """In the tokens, a primitive is followed by its first argument's name and shape."""
        tokens = self.fingerprint.tokens
        return any(
            isinstance(size, int) and size >= _LARGE_MATRIX
            for k, token in enumerate(tokens)
            if isinstance(token, str) and token in FACTORISATIONS
            for size in tokens[k + 2 : k + 3]
        )

    @cached_property
    def loops(self) -> bool:
        return SCAN in (token for token in self.fingerprint.tokens if isinstance(token, str))

    def run(self, inputs: Inputs, choose: Callable[[Site], Any]) -> Trace:
        if is_first_run(self.model):
            read(self, inputs)
        return sites.run(self.model, self.template.join(inputs), choose)

    def at(self, params: Params, inputs: Inputs, pooled: Collection[str] = ()) -> Trace:
        """The trace at constrained values. Other latent sites, and new groups, are drawn.

        A count is not, since NumPyro's own samplers of counts index out of range on purpose.
        """

        def choose(site: Site) -> Any:
            given = params.get(site["name"]) if site["free"] else None
            if given is None and site["free"] and site["type"] == "sample":
                return sites.placeholder(site) if site["fn"].is_discrete else None
            if given is None or site["name"] not in pooled:
                return given
            return sites.extended(site, given, seeded_key(0))

        return self.run(inputs, choose)

    def guess(self, inputs: Inputs) -> tuple[Trace, Params]:
        """The trace at a first guess, and that guess for each continuous free site."""
        guesses = {}

        def choose(site: Site) -> Any:
            if not site["free"]:
                return None
            if site["type"] == "sample" and site["fn"].is_discrete:
                return sites.placeholder(site)
            guesses[site["name"]] = sites.first_guess(site)
            return sites.constrained(site, guesses[site["name"]])

        return self.run(inputs, choose), guesses


class Outline(NamedTuple):
    """A model on its real arguments, before any array is known to hold rows."""

    call: Call
    inputs: Inputs
    num_rows: int  #: of its largest observed site


def read(call: Call, inputs: Inputs) -> tuple[Fingerprint, int]:
    """A fingerprint of all that a fit asks of the model, and the rows of its largest site."""
    is_first_run(call.model)  # This is that run.
    sizes = [0]

    def run(arrays: list[Any]) -> tuple[Trace, list[Any]]:
        trace = call.guess(call.template.arranged(arrays))[0]
        sizes[1:] = [len(sites.observed(s).y) for s in trace.values() if sites.is_observed(s)]
        return trace, [_log_prob(site) for site in trace.values() if site["type"] == "sample"]

    return fingerprint_of(run, call.template.in_order(abstract(inputs))), max(sizes)


def _log_prob(site: Site) -> jax.Array:
    value = site["value"]
    if sites.is_observed(site):
        dtype = int if sites.strip(site["fn"])[0].is_discrete else float
        value = jnp.asarray(value if isinstance(value, jax.Array) else np.asarray(value), dtype)
    try:
        return site["fn"].log_prob(value)
    except NotImplementedError as error:
        raise ValueError(
            f"The distribution at site '{site['name']}' has no log_prob. Give it one, or write the "
            "model as a Simulator, which needs only draws."
        ) from error


def in_some_form(attempt: Callable[[Form], _Result], first: Form = "traced") -> _Result:
    """Try the forms of the arguments in turn, from the quickest to the most faithful."""
    for form in FORMS[FORMS.index(first) : -1]:
        # A model may need concrete values, or want a data frame as a data frame.
        with suppress(*NEEDS_CONCRETE, AttributeError, IndexError):
            return attempt(form)
    return attempt(FORMS[-1])


def call_of(model: Callable[..., Any], arguments: Arguments, first: Form = "traced") -> Outline:
    """The model with its arrays traced if it allows that, and as constants if it does not."""

    def attempt(form: Form) -> Outline:
        template, inputs = Template.split(arguments, form)
        code, num_rows = read(Call(model, template), inputs)
        return Outline(Call(model, template, code, abstract(inputs)), inputs, num_rows)

    try:
        return in_some_form(attempt, first)
    except (TypeError, ValueError) as error:
        if cause := explain(by_name(model, *arguments), error):
            raise ValueError(cause) from error
        raise


def with_rows(outline: Outline) -> tuple[Call, Inputs]:
    """The call that knows which of its arrays hold rows."""
    call = outline.call
    template, inputs = call.template.with_rows(outline.inputs, outline.num_rows)
    return Call(call.model, template, call.fingerprint, abstract(inputs)), inputs


def for_any_size(call: Call, inputs: Inputs) -> Call | None:
    """The call at the probe size, which stands for all sizes, if the model allows that."""
    found = at_probe_size(lambda small: read(call, small)[0], call.fingerprint, inputs)
    return None if found is None else Call(call.model, call.template, *found)
