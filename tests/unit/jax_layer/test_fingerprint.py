import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_mmd._jax.fingerprint import digest, fingerprint

X = np.ones(3)


def scaled(values):
    return lambda x: x * values


def through_a_jitted_helper(values):
    helper = jax.jit(scaled(values))
    return lambda x: helper(x)


def inside_a_loop(values):
    return lambda x: jax.lax.fori_loop(0, 2, lambda _, x: x * values, x)


def through_a_callback(values):
    return lambda x: jax.pure_callback(scaled(values), jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def with_a_custom_derivative(values):
    function = jax.custom_jvp(lambda x: x + 0)
    function.defjvps(lambda tangent, result, x: tangent * values)
    return function


def with_a_rule_for_a_jax_function(values):
    function = jax.custom_vjp(jnp.sin)
    function.defvjp(lambda x: (jnp.sin(x), None), lambda _, cotangent: (cotangent * values,))
    return function


@pytest.mark.parametrize("factory", [scaled, through_a_jitted_helper, inside_a_loop])
def test_functions_are_equal_just_if_their_constants_are(factory):
    first, same, other = (fingerprint(factory(np.array([1.0, 2, v])), X) for v in (3, 3, 4))
    assert first == same and hash(first) == hash(same) and first != other


@pytest.mark.parametrize(
    "factory", [through_a_callback, with_a_custom_derivative, with_a_rule_for_a_jax_function]
)
def test_code_that_cannot_be_read_is_never_shared(factory):
    assert fingerprint(factory(1.0), X) != fingerprint(factory(2.0), X)


def test_jaxs_own_custom_derivatives_are_shared():
    assert fingerprint(jax.nn.relu, X) == fingerprint(jax.nn.relu, X)


def test_one_function_is_read_afresh():
    settings = {"slope": 1.0}

    def function(x):
        return settings["slope"] * x

    before = fingerprint(function, X)
    settings["slope"] = 2.0
    assert fingerprint(function, X) != before


def test_operations_their_order_and_shapes_count():
    functions = [lambda x: x - jnp.sin(x), lambda x: jnp.sin(x) - x, lambda x: x - jnp.cos(x)]
    assert len({fingerprint(f, x) for f in functions for x in (X, X[:2])}) == 6


def test_agreement_across_sizes():
    def agrees(function):
        first, second = (fingerprint(function, np.ones((n, 2))) for n in (7, 11))
        return first.agrees_across_sizes(second, 7, 11)

    assert agrees(lambda x: (x * np.ones((len(x), 1))).ravel())
    assert not agrees(lambda x: x * np.arange(len(x))[:, None])
    assert not agrees(lambda x: jnp.sin(x) if len(x) > 10 else x)


def test_digest_sees_every_entry_the_shape_and_the_type():
    zeros = np.zeros(10_000)
    arrays = [zeros, 1.0 * (np.arange(10_000) == 5000), zeros.reshape(2, -1), zeros.astype(int)]
    assert len({digest(a) for a in [*arrays, jax.random.key(0), jax.random.key(1)]}) == 6
    assert digest(zeros) == digest(zeros.copy())
