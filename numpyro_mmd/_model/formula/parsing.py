"""A formula's text as terms and expressions, given the frame's columns and the caller's names."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import formulaic
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term

from . import syntax, tables
from .expressions import Expression

_OFFSET = re.compile(r"offset\(.*\)$")


class Side(NamedTuple):
    """A one-sided formula."""

    text: str
    terms: formulaic.Formula  #: in which each factor is looked up by its text
    factors: dict[str, Expression]


class Formula(NamedTuple):
    text: str
    response: str
    outcomes: tuple[Expression, ...]  #: the response, or the successes and the failures
    fixed: Side
    groups: tuple[tuple[syntax.GroupTerm, Side], ...]
    offsets: Side  #: the terms offset(...)
    parts: dict[str, Side]  #: of ``dispersion`` and ``zeros``, in that order

    @property
    def sides(self) -> list[Side]:
        return [self.fixed, *(side for _, side in self.groups), self.offsets, *self.parts.values()]

    @property
    def factors(self) -> dict[str, Expression]:
        return {name: own for side in self.sides for name, own in side.factors.items()}

    @property
    def expressions(self) -> list[Expression]:
        return [*self.factors.values(), *self.outcomes]

    @property
    def grouping(self) -> list[str]:
        """The columns that label the groups."""
        return list(dict.fromkeys(name for term, _ in self.groups for name in term.factors))


def terms_in(text: str, others: Sequence[str] = ()) -> Any:
    """As formulaic reads them. A dot stands for the ``others``."""
    return formulaic.Formula.from_spec(text, context={"__formulaic_variables_available__": others})


def quoted(name: str) -> str:
    return name if name.replace(".", "_").isidentifier() else f"`{name}`"


def spelt(term: Term, joint: str) -> str:
    parts = (quoted(f.expr) if f.eval_method.value == "lookup" else f.expr for f in term.factors)
    return joint.join(parts)


def _text_of(node: Any) -> str:
    if not isinstance(node, ASTNode):
        return quoted(node.token) if node.kind.value == "name" else node.token
    symbol, parts = node.operator.symbol, [_text_of(part) for part in node.args]
    return f"({f' {symbol} '.join(parts)})" if len(parts) > 1 else symbol + "".join(parts)


def lost_powers(text: str, others: Sequence[str] = ()) -> Iterator[str]:
    """The powers of one term. Crossing a term with itself gives that term again."""
    nodes: list[Any] = [DefaultFormulaParser().get_ast(text, context={})]
    while nodes:
        if not isinstance(node := nodes.pop(), ASTNode):
            continue
        nodes += node.args
        parts, symbol = [_text_of(part) for part in node.args], node.operator.symbol
        if symbol in ("**", "^") or (symbol in ("*", ":") and parts[0] == parts[1]):
            base = re.sub(r"(?<=[-+] )[\d.]+(?=[ )])|(?<=\()[\d.]+(?= [-+])", "1", parts[0])
            if sum(term != "1" for term in terms_in(base, others)) < 2:
                yield f"{parts[0].replace(' : ', ' * ')}**{2 if symbol in ('*', ':') else parts[1]}"


def _side(
    text: str, others: Sequence[str], columns: Collection[str], scope: Mapping[str, Any]
) -> Side:
    # Formulaic would drop the brackets of x^(1/3), and Python reserves the word "as".
    text = re.sub(r"(?<![\w.`])as\.factor\(", "factor(", syntax.with_powers(text))
    try:
        for power in lost_powers(text, others):
            raise ValueError(
                f"Among terms, a power stands for interactions, so {power} would vanish. Write "
                f"I({power})."
            )
        terms = terms_in(text, others)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"The formula cannot be read: {str(error).splitlines()[0]} Put arithmetic and Python "
            "code inside I(...), and a name that Python reserves inside Q, as in C(Q('class'))."
        ) from error
    factors = {}

    def looked_up(factor: Factor) -> Factor:
        if (method := factor.eval_method.value) == "literal":
            return factor
        if method == "lookup" and factor.expr not in scope:
            tables.require(columns, [factor.expr])
        factors[factor.expr] = Expression.of(factor.expr, columns, scope)
        return Factor(factor.expr, eval_method="lookup")

    return Side(text, formulaic.Formula([Term(map(looked_up, t.factors)) for t in terms]), factors)


def _with_offsets_apart(side: Side) -> tuple[Side, Side]:
    def part(terms: list[Term]) -> Side:
        names = {factor.expr for term in terms for factor in term.factors}
        factors = {name: own for name, own in side.factors.items() if name in names}
        return Side(side.text, formulaic.Formula(terms), factors)

    offsets = [t for t in side.terms if len(t.factors) == 1 and _OFFSET.match(t.factors[0].expr)]
    return part([term for term in side.terms if term not in offsets]), part(offsets)


def _outcomes(response: str, family: str, columns: Collection[str]) -> list[str]:
    if response.strip("`") in columns:
        return [response]
    text = syntax.without_brackets(syntax.with_powers(response))
    if text.startswith("Surv("):
        raise ValueError(
            "Surv marks the events. Write the time alone on the left, and mark the censored rows, "
            'as in regress("time ~ x", data, "weibull", censored=data["event"] == 0).'
        )
    if pair := re.fullmatch(r"cbind(\(.*\))", text):
        return syntax.split(pair[1][1:-1], ",")
    parts = syntax.split(text, "+") if family == "binomial" else [text]
    return [syntax.without_brackets(part) for part in parts]


def others_in(parts: syntax.Parts, columns: Sequence[str], special: Collection[Any]) -> list[str]:
    """What a dot stands for: the columns that the fixed terms name, and then those with no role."""
    terms = syntax.split(parts.fixed, "+")
    named = syntax.columns_in(" + ".join(t for t in terms if not _OFFSET.match(t)), columns)
    roles = {*syntax.columns_in(f"{parts.response} + {parts.fixed}", columns), parts.response}
    roles |= {*special}
    roles |= {name for term in parts.groups for name in term.factors}
    return named + [name for name in columns if name not in roles]


def further_formulas(dispersion: Any, zeros: Any) -> dict[str, str]:
    """Those that are given."""
    given = {"dispersion": dispersion, "zeros": zeros}
    return {part: text for part, text in given.items() if text is not None}


def parsed(
    text: str,
    family: str,
    columns: Sequence[str],
    special: Collection[Any],
    scope: Mapping[str, Any],
    further: Mapping[str, str] | None = None,
) -> Formula:
    """``special`` names the columns with a role, such as the weights. ``scope`` holds the caller's
    variables, and ``further`` any formulas for the dispersion and the zeros."""
    parts = syntax.parts_of(text)
    others, outcomes = (
        others_in(parts, columns, special),
        _outcomes(parts.response, family, columns),
    )
    fixed, offsets = _with_offsets_apart(_side(parts.fixed, others, columns, scope))
    found = Formula(
        text,
        parts.response,
        tuple(Expression.of(part, columns, scope, is_response=True) for part in outcomes),
        fixed,
        tuple((term, _side(term.terms, others, columns, scope)) for term in parts.groups),
        offsets,
        {
            part: _side(syntax.right_side(part, own), others, columns, scope)
            for part, own in (further or {}).items()
        },
    )
    for side in (side for side in found.sides if side is not offsets):
        for own in (own for own in side.factors.values() if own.code and "offset" in own.words):
            raise ValueError(f"{own.text} is no offset. Add one as a term of the main formula.")
    for part in (part for part, side in found.parts.items() if parts.response in side.factors):
        raise ValueError(f"The formula for {part} cannot hold the response itself.")
    return found
