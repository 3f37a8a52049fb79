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


class Side(NamedTuple):
    """A one-sided formula."""

    terms: formulaic.Formula  #: in which each factor is looked up by its text
    factors: dict[str, Expression]


class Formula(NamedTuple):
    text: str
    response: str
    outcomes: tuple[Expression, ...]  #: the response, or the successes and the failures
    fixed: Side
    groups: tuple[tuple[syntax.GroupTerm, Side], ...]

    @property
    def sides(self) -> list[Side]:
        return [self.fixed, *(side for _, side in self.groups)]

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

    return Side(formulaic.Formula([Term(map(looked_up, term.factors)) for term in terms]), factors)


def _outcomes(response: str, family: str, columns: Collection[str]) -> list[str]:
    if response.strip("`") in columns:
        return [response]
    text = syntax.without_brackets(syntax.with_powers(response))
    if pair := re.fullmatch(r"cbind(\(.*\))", text):
        return syntax.split(pair[1][1:-1], ",")
    parts = syntax.split(text, "+") if family == "binomial" else [text]
    return [syntax.without_brackets(part) for part in parts]


def others_in(parts: syntax.Parts, columns: Sequence[str], special: Collection[Any]) -> list[str]:
    """What a dot stands for: the columns that the fixed terms name, and then those with no role."""
    named = syntax.columns_in(parts.fixed, columns)
    roles = {*syntax.columns_in(parts.response, columns), parts.response, *special, *named}
    roles |= {name for term in parts.groups for name in term.factors}
    return named + [name for name in columns if name not in roles]


def parsed(
    text: str,
    family: str,
    columns: Sequence[str],
    special: Collection[Any],
    scope: Mapping[str, Any],
) -> Formula:
    """``special`` names the weights and the offset, and ``scope`` holds the caller's variables."""
    parts = syntax.parts_of(text)
    others, outcomes = (
        others_in(parts, columns, special),
        _outcomes(parts.response, family, columns),
    )
    return Formula(
        text,
        parts.response,
        tuple(Expression.of(part, columns, scope, is_response=True) for part in outcomes),
        _side(parts.fixed, others, columns, scope),
        tuple((term, _side(term.terms, others, columns, scope)) for term in parts.groups),
    )
