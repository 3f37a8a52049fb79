"""A factor or a response as Python: which columns it reads, and what it takes from the caller."""

import ast
import builtins
import copy
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from ..._base.errors import listing
from . import syntax, tables
from .functions import FUNCTIONS

#: Functions that say what a missing value stands for. Any other might hide one, as NaN > 3 does.
_FILLS = set(
    "fillna ffill bfill interpolate combine_first nan_to_num isna isnull notna notnull isnan "
    "isfinite".split()
)
#: Functions of a row's neighbours, which include the rows that the fit drops.
_SEQUENCES = set(
    "lag shift diff pct_change rolling expanding ewm cumsum cumprod cummin cummax cumcount ffill "
    "bfill interpolate".split()
)
#: Ways to declare a value missing.
_BLANKS = {"nan", "NA", "where", "mask", "to_numeric"}
#: Functions that answer for a missing value as they would for a number.
_COMPARISONS = set("isin between digitize gt ge lt le eq ne astype".split())
_OPERATORS = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Pow: "pow", ast.Div: "truediv",
    ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.USub: "neg",
}  # fmt: skip
#: Syntax with variables of its own.
_SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def _classes(values: Any, contrasts: Any = None, *, levels: Any = None) -> pd.Series:
    """C() in a response, which gives classes."""
    if contrasts is not None:
        raise ValueError("A response has no contrasts. Order its classes with levels=[...].")
    if levels is not None and (lacking := set(pd.Series(values).dropna()) - set(levels)):
        raise ValueError(f"Its levels leave out {listing(sorted(map(repr, lacking)))}.")
    return pd.Series(pd.Categorical(values, levels, ordered=None if levels is None else True))


def _template(code: str, *args: ast.expr, keywords: Collection[ast.keyword] = ()) -> ast.expr:
    """The code, with these further arguments in its one call."""
    tree = ast.parse(code, mode="eval").body
    call = next(node for node in ast.walk(tree) if isinstance(node, ast.Call))
    call.args += args
    call.keywords += keywords
    return tree


class _Resolver(ast.NodeTransformer):
    """A value is a column, else the caller's, else the formula's. As in R, only a function hides a
    function. Whatever reads no column is evaluated now, so that later changes cannot reach it."""

    def __init__(self, tree: ast.AST, columns: Mapping[str, str], scope: Mapping[str, Any]):
        self.columns, self.scope = columns, ChainMap({"np": np}, scope, FUNCTIONS, vars(builtins))  # type: ignore[arg-type]
        self.local = {n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)} | {
            n.id for n in ast.walk(tree) if isinstance(getattr(n, "ctx", None), ast.Store)
            if isinstance(n, ast.Name)
        }  # fmt: skip
        self.aliases, self.outside = dict[str, str](), dict[str, tuple[str, Any]]()
        self.filled, self.operands, self.words = set[str](), set[str](), set[str]()
        self.calls, self.depth = 0, 0

    def _column(self, node: ast.AST) -> str | None:
        match node:
            case ast.Name() | ast.Attribute():  # R's names hold dots.
                return self.columns.get(ast.unparse(node))
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                return self.columns.get(name)
        return None

    def _read_by(self, node: ast.AST) -> list[str]:
        """The columns and the local variables."""
        if name := self._column(node):
            return [name]
        if isinstance(node, ast.Name) and node.id in self.local:
            return [node.id]
        callee = node.func if isinstance(node, ast.Call) else None
        parts = (p for p in ast.iter_child_nodes(node) if not (p is callee and type(p) is ast.Name))
        return [name for part in parts for name in self._read_by(part)]

    def _looked_up(self, name: str, *, called: bool) -> Any:
        for layer in self.scope.maps:
            if name in layer and (callable(layer[name]) or not called):
                return layer[name]
        if called:
            raise ValueError(
                f"There is no function '{name}'. Write C(x) for a factor, bs(x) for a spline, "
                "and NumPy's functions like np.sin(x) or np.where(test, a, b)."
            )
        raise tables.absence([name], dict.fromkeys(self.columns.values()))

    def _hoisted(self, node: ast.expr, *, called: bool = False) -> ast.expr:
        if isinstance(node, ast.Name):
            value = self._looked_up(node.id, called=called)
            if value is FUNCTIONS.get(node.id, node):
                return ast.parse(f"_functions[{node.id!r}]", mode="eval").body
        else:
            callees = [n.func for n in ast.walk(node) if isinstance(n, ast.Call)]
            names = (n for n in ast.walk(node) if isinstance(n, ast.Name))
            scope = {n.id: self._looked_up(n.id, called=n in callees) for n in names}
            value = eval(ast.unparse(node), scope)
        alias = f"_outside{len(self.outside)}"
        self.outside[alias] = ast.unparse(node), value if callable(value) else copy.deepcopy(value)
        return ast.Name(alias, ast.Load())

    def visit(self, node: ast.AST) -> Any:
        if name := self._column(node):
            alias = node.id if isinstance(node, ast.Name) else f"_column{len(self.aliases)}"
            self.aliases[alias] = name
            return ast.Name(alias, getattr(node, "ctx", ast.Load()))
        is_value = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
        if is_value and not self._read_by(node):
            return self._hoisted(node)  # type: ignore[arg-type]
        self.depth += isinstance(node, _SCOPES)
        found = super().visit(node)
        self.depth -= isinstance(node, _SCOPES)
        return found

    def visit_BinOp(self, node: ast.BinOp | ast.UnaryOp) -> ast.AST:
        if type(node.op) not in _OPERATORS:
            return self.generic_visit(node)
        operands = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.operand]
        bare = list(filter(None, map(self._column, operands)))
        self.operands.update(bare if len(bare) == 2 or isinstance(node.op, ast.Mult) else ())
        return _template(f"_applied({_OPERATORS[type(node.op)]!r})", *map(self.visit, operands))

    visit_UnaryOp = visit_BinOp

    def _compared(self, node: ast.expr) -> ast.expr:
        """A bare column's own missing values drop their rows, unless they are dealt with."""
        return node if isinstance(node, ast.Name | ast.Constant) else _template("_compared()", node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        left, *others = (self._compared(self.visit(n)) for n in (node.left, *node.comparators))
        return ast.Compare(left, node.ops, others)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        read, name = self._read_by(node), getattr(node.func, "attr", getattr(node.func, "id", ""))
        blank = name == "replace" and node.args and ast.unparse(node.args[0]) == "np.nan"
        is_named = isinstance(node.func, ast.Name) and name not in self.local
        func = self._hoisted(node.func, called=True) if is_named else self.visit(node.func)
        _, function = self.outside.get(getattr(func, "id", ""), ("", None))
        words = {name, *getattr(getattr(function, "__code__", None), "co_names", ())}
        self.words |= words
        # Of several columns, a function of the caller's may fill in only some.
        fills = name in _FILLS or blank or (words & _FILLS and len(set(read)) == 1)
        self.filled.update(read if fills else ())
        args, keywords = list(map(self.visit, node.args)), list(map(self.visit, node.keywords))
        if name in _COMPARISONS and isinstance(func, ast.Attribute):
            func.value = self._compared(func.value)
        elif name in _COMPARISONS:
            args[:1] = map(self._compared, args[:1])
        if self.depth:  # It may run many times, so it has no one value.
            return ast.Call(func, args, keywords)
        k = self.calls = self.calls + 1
        code = f"_constants[{k}] if {k} in _constants else _call({k})"
        return _template(code, func, *args, keywords=keywords)


@dataclass(frozen=True, eq=False)
class Expression:
    text: str
    code: str | None = None  #: what `evaluation` runs. None for a bare column
    #: From the names in the code to the columns.
    aliases: Mapping[str, str] = field(default_factory=dict)
    #: From the names in the code to the caller's own spelling and value.
    outside: Mapping[str, tuple[str, Any]] = field(default_factory=dict)
    filled: frozenset[str] = frozenset()  #: the columns whose missing values it deals with
    operands: frozenset[str] = frozenset()  #: those that, as text, it would join or repeat
    words: frozenset[str] = frozenset()  #: the names in it, and in the caller's functions
    #: Whether its syntax, calls apart, leaves each row to itself.
    is_elementwise: bool = True
    is_response: bool = False

    @classmethod
    def of(
        cls,
        text: str,
        columns: Collection[str],
        scope: Mapping[str, Any],
        *,
        is_response: bool = False,
    ) -> "Expression":
        for name in (name for name in (text, text.strip("`")) if name in columns):
            return cls(name, is_response=is_response)
        try:
            python, ticked = syntax.as_python(text)
            tables.require(columns, ticked.values())
            tree = ast.parse(python, mode="eval")
            nodes = list(ast.walk(tree))
            callees = [node.func for node in nodes if isinstance(node, ast.Call)]
            mixing = (ast.Subscript, ast.MatMult, ast.Attribute, *_SCOPES)
            # Python reads a name in its normal form, in which the micro sign is a mu.
            known = {normalize("NFKC", n): n for n in columns} | {n: n for n in columns}
            resolver = _Resolver(tree, known | ticked, scope)
            code = ast.unparse(ast.fix_missing_locations(resolver.visit(tree)))
        except Exception as error:
            raise failure(text, error) from error
        return cls(
            text,
            code,
            resolver.aliases,
            resolver.outside,
            frozenset(resolver.filled),
            frozenset(resolver.operands),
            frozenset(resolver.words | {n.attr for n in nodes if isinstance(n, ast.Attribute)}),
            not any(isinstance(node, mixing) and node not in callees for node in nodes),
            is_response,
        )

    @property
    def functions(self) -> Mapping[str, Any]:
        return FUNCTIONS | dict.fromkeys(("C", "factor") * self.is_response, _classes)

    @property
    def variables(self) -> list[str]:
        return list(dict.fromkeys(self.aliases.values())) if self.code else [self.text]

    @property
    def required(self) -> list[str]:
        """The columns in which a missing value drops its row."""
        return [name for name in self.variables if name not in self.filled]

    @property
    def reads_neighbours(self) -> bool:
        return bool(self.words & _SEQUENCES)

    @property
    def leaves_blanks(self) -> bool:
        """Whether a NaN among its values is meant as a missing value, and is no failure."""
        return bool(self.words & (_SEQUENCES | _BLANKS))


def failure(text: str, error: Exception) -> ValueError:
    reason = error if type(error) is ValueError else f"{type(error).__name__}: {error}"
    return ValueError(f"{text} cannot be evaluated. {reason}")
