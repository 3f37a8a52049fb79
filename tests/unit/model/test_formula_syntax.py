import pytest

from numpyro_mmd._model.formula.syntax import columns_in, has_a_dot, parts_of


@pytest.mark.parametrize(
    "rhs, fixed, groups",
    [
        ("x + (1 + x | g) + z", "x + z", [("1 + x", ("g",), True)]),
        ("(x || `a b`:c)", "1", [("x", ("a b", "c"), False)]),
        ("x + (1 | a/b) - 1", "x - 1", [("1", ("a",), True), ("1", ("a", "b"), True)]),
        ("(a + b) * c + I(p | q) + `u|v`", "(a + b) * c + I(p | q) + `u|v`", []),
        ("-1 + x + (0 + x | g)", "- 1 + x", [("0 + x", ("g",), True)]),
    ],
)
def test_group_terms_are_taken_out(rhs, fixed, groups):
    parts = parts_of(f"y ~ {rhs}")
    assert (parts.fixed.strip(), list(parts.groups)) == (fixed, groups)


def test_columns_are_told_from_keywords_functions_and_text():
    columns = ["df", "C", "age", "a b", "Sepal.Length", "x", "site", "north", "q r"]
    text = "bs(age, df=4) + C(site, levels=['north']) + `a b`:Sepal.Length + {x.abs()} + Q('q r')"
    assert columns_in(text, columns) == ["age", "site", "a b", "Sepal.Length", "x", "q r"]
    assert columns_in("I(x == 1)", columns) == ["x"]
    assert has_a_dot(". - x") and not has_a_dot("np.log(x) + I(z * .5) + `a .`")
