"""Splitting a formula into its response, its fixed terms and lme4's group terms."""

import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

#: Quoted text, in which no bracket or operator counts.
_QUOTED = re.compile(r"`[^`]*`|'[^']*'|\"[^\"]*\"")
#: A name in backticks, in Q("..."), or bare. A bare one is no keyword and no function.
_NAME = re.compile(
    r"`([^`]+)`|Q\(['\"](.+?)['\"]\)|'[^']*'|\"[^\"]*\"|([^\W\d][\w.]*+)(\s*[(=](?!=))?"
)


class GroupTerm(NamedTuple):
    terms: str  #: a one-sided formula
    factors: tuple[str, ...]  #: the columns whose combinations are the groups
    correlated: bool


class Parts(NamedTuple):
    response: str
    fixed: str
    groups: tuple[GroupTerm, ...]


def split(text: str, separator: str) -> list[str]:
    """At each separator that lies outside all brackets and quotes."""
    bare = _QUOTED.sub(lambda match: " " * len(match[0]), text)
    depth, ends = 0, [-1]
    for k, character in enumerate(bare):
        depth += (character in "([{") - (character in ")]}")
        ends += [k] * (character == separator and not depth)
    return [text[a + 1 : b].strip() for a, b in zip(ends, [*ends[1:], len(text)], strict=True)]


def _group_terms(term: str) -> list[GroupTerm]:
    """``(x | a/b)`` stands for ``(x | a) + (x | a:b)``, and ``||`` for uncorrelated effects."""
    sides = split(term[1:-1], "|") if term.startswith("(") and term.endswith(")") else []
    if len(sides) < 2:
        return []
    if not (sides[0] and sides[-1]) or sides[1:-1] not in ([], [""]):
        raise ValueError(f"{term} is no group term. Write one as (1 + x | group).")
    found, factors = [], list[str]()
    for level in split(sides[-1], "/"):
        factors += [name.strip("`") for name in split(level, ":")]
        found.append(GroupTerm(sides[0], tuple(factors), correlated=len(sides) == 2))
    return found


def right_side(part: str, formula: str) -> str:
    """Of the formula for the dispersion or the zeros."""
    if not isinstance(formula, str) or len(sides := split(formula, "~")) != 2 or sides[0]:
        raise ValueError(f'{part} must be a formula such as "~ w" or "~ 1"; got {formula!r}.')
    if (parts := parts_of(f"y ~ {sides[1] or 1}")).groups:
        raise ValueError(
            f"The formula for {part} cannot have a group term, since effects are integrated out of "
            "the main predictor alone. Make the group an ordinary factor there."
        )
    return parts.fixed


def parts_of(formula: str) -> Parts:
    if not isinstance(formula, str) or len(sides := split(formula, "~")) != 2 or not all(sides):
        raise ValueError(f'The formula must be text such as "y ~ x + z"; got {formula!r}.')
    fixed, groups = [], []
    for term in split(sides[1], "+"):
        first, *removed = split(term, "-")
        if any(part.startswith("offset(") for part in removed):
            raise ValueError("An offset cannot be subtracted. Write + offset(-x).")
        groups += (found := _group_terms(first))
        fixed.append(" - ".join(["" if found else first, *removed]))
    text = " + ".join(filter(None, fixed)).replace("+  -", "-")
    if len(split(text, "|")) > 1:
        raise ValueError(
            "A group term needs brackets of its own, as in y ~ x + (1 | group). "
            'A formula for extra zeros goes in zeros="~ w".'
        )
    return Parts(sides[0], text or "1", tuple(groups))


def has_a_dot(terms: str) -> bool:
    """A lone dot stands for every other column."""
    return bool(re.search(r"(?<![\w.)\]])\.(?![\w.])", _QUOTED.sub("q", terms)))


def has_loose_logic(text: str) -> bool:
    """Whether & or | stands beside a comparison, with no bracket to say which comes first."""
    stretches = [set[bool]()]
    for token in re.findall(r"<<|>>|[<>]|[=!]=|[][(){},&|~]", _QUOTED.sub("", text)):
        if token in "([{":
            stretches.append(set())
        elif token in ")]}":
            stretches = stretches[:-1] or [set()]
        elif token == "," or (token == "~" and len(stretches) == 1):
            stretches[-1] = set()
        elif token not in ("<<", ">>", "~"):
            stretches[-1].add(token in "&|")
        if len(stretches[-1]) > 1:
            return True
    return False


def columns_in(text: str, columns: Collection[str]) -> list[str]:
    """Those that are mentioned, in order."""
    found: list[Any] = []
    for ticked, quoted, bare, called in _NAME.findall(text):
        whole = ticked or quoted or (not called and bare)
        found.append(whole if whole in columns else "." in bare and bare.split(".")[0])
    return [name for name in dict.fromkeys(found) if name in columns]


def with_powers(text: str) -> str:
    """With R's ^ as Python's **."""
    return re.sub(rf"({_QUOTED.pattern})|\^", lambda match: match[1] or "**", text)


def without_brackets(text: str) -> str:
    """Without a pair of round or curly brackets that encloses all of it."""
    inner = _QUOTED.sub("", text[1:-1])
    depths = itertools.accumulate((c in "([{") - (c in ")]}") for c in inner)
    enclosed = text[:1] + text[-1:] in ("()", "{}") and min(depths, default=0) >= 0
    return without_brackets(text[1:-1].strip()) if enclosed else text


def as_python(text: str) -> tuple[str, dict[str, str]]:
    """With an identifier for each name in backticks, and those names by identifier."""
    names = dict[str, str]()

    def replaced(match: re.Match) -> str:
        if not match[0].startswith("`"):
            return match[0]
        names[alias := f"_ticked{len(names)}"] = match[0][1:-1]
        return alias

    return _QUOTED.sub(replaced, " ".join(text.splitlines())).strip(), names
