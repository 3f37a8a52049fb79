"""Each of these fails if JAX changes a behaviour that the package relies on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from numpyro_mmd._jax import internals

X = np.array([1.0, 2.0, 3.0])


def equations(function, *args):
    """Those inside calls of jitted functions too."""

    def walk(jaxpr):
        for equation in jaxpr.eqns:
            body = internals.called_jaxpr(equation)
            yield from [equation] if body is None else walk(body)

    return list(walk(jax.make_jaxpr(function)(*args).jaxpr))


def names(function, *args):
    return {equation.primitive.name for equation in equations(function, *args)}


def callback(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def test_numbers_can_be_had_in_the_middle_of_a_trace():
    def function(x):
        with internals.outside_any_trace():
            number = jnp.ones(()) + 1
        assert internals.is_traced(number, x) and internals.is_traced(jnp.ones(()) + 1)
        assert not internals.is_traced(number, X) and float(number) == 2

    jax.make_jaxpr(function)(X)


def test_a_jaxpr_is_evaluated_with_other_constants():
    closed = jax.make_jaxpr(lambda x: x * X)(X)
    (found,) = internals.evaluate(closed.jaxpr, [-X], X)
    np.testing.assert_array_equal(found, -(X**2))


@pytest.mark.parametrize("size, options", [(3, {"xla_backend_optimization_level": 0}), (99, None)])
def test_only_brief_code_is_left_unoptimised(monkeypatch, size, options):
    a, given, compile = np.ones((size, size)), [], jax.stages.Lowered.compile
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda *args: given.append(args[1]) or compile(*args)
    )
    code = internals.compile_lowered(jax.jit(jnp.dot).lower(a, a))
    assert given == [options] and np.all(code(a, a) == size)


@pytest.mark.parametrize("index, fails", [(2, False), (3, True)])
def test_an_index_out_of_range_is_reported(index, fails):
    error = internals.failed_index(lambda x, i: x[i], jnp.asarray(X), jnp.array([index]))
    assert bool(error.get()) == fails


def test_gathering_from_all_processes_adds_no_axis():
    np.testing.assert_array_equal(internals.from_all_processes(jnp.asarray(X)), X, strict=True)


def test_a_constant_is_live_while_someone_holds_its_array():
    held = [np.arange(3.0)]
    (constant,) = jax.make_jaxpr(lambda x: x * held[0])(X).consts
    assert internals.has_live_source(constant)
    (constant,) = jax.make_jaxpr(lambda x: x * np.arange(3.0))(X).consts
    assert not internals.has_live_source(constant)


def test_constants_are_found_inside_the_users_loops_and_calls():
    def function(x):
        x = jax.jit(lambda x: x + 2 * X)(x) * X
        return jax.lax.fori_loop(0, 2, lambda _, x: jnp.sinc(x) - 3 * X, x)

    found = internals.numpy_constants(jax.make_jaxpr(function)(X))
    assert sorted(a[0] for a in found if a.ndim) == [1, 2, 3]


def test_literals():
    (equation,) = equations(lambda x: x + 2, X)
    assert [internals.is_literal(atom) for atom in equation.invars] == [False, True]


def test_the_names_of_primitives():
    def linear(x):
        x = jnp.stack([-x, x - jnp.copy(x) + x]).T.reshape(1, 6).squeeze(0)
        return jnp.concatenate([x[None], x[None]])

    def jumping(x):
        x = jax.lax.rem(jnp.sign(jnp.round(jnp.ceil(jnp.floor(x)))), x)
        x = jax.lax.cond(x[0] > 0, jnp.sin, jnp.cos, callback(x))
        return jax.lax.while_loop(jnp.any, jnp.sin, jax.lax.map(jnp.sin, x))

    def factorising(a):
        solved = jax.scipy.linalg.solve_triangular(jnp.linalg.cholesky(a), a)
        return solved, jax.lax.linalg.lu(a), jnp.linalg.eigh(a)

    assert names(linear, X) <= internals.LINEAR
    assert names(jumping, X) >= internals.JUMPING
    assert names(factorising, np.eye(2)) >= internals.FACTORISATIONS
    assert internals.GATHER in names(lambda x, i: x[i], X, np.arange(2))
    assert names(lambda x: jax.lax.map(jnp.sin, x), X) == {internals.SCAN}


@pytest.mark.parametrize(
    "function, expected",
    [
        (lambda x: 2 * x, True),
        (lambda x: x / 2, True),
        (lambda x: x.astype(np.float32), True),
        (lambda x: x * x, False),
        (lambda x: 2 / x, False),
    ],
)
def test_products_with_a_constant(function, expected):
    (equation,) = equations(function, X)
    varies = [not internals.is_literal(atom) for atom in equation.invars]
    assert internals.is_product(equation.primitive.name, varies) == expected


def test_only_the_users_own_python_is_opaque():
    forward, backward = jax.custom_jvp(jnp.sin), jax.custom_vjp(jnp.sin)
    forward.defjvp(lambda x, change: (jnp.sin(*x), change[0]))
    backward.defvjp(lambda x: (jnp.sin(x), None), lambda _, change: (change,))
    batched = jax.custom_batching.custom_vmap(jnp.sin)
    batched.def_vmap(lambda size, axes, x: (x, axes[0]))
    for function in (forward, backward, batched, callback):
        assert any(map(internals.is_opaque, equations(function, X)))
    (relu,) = equations(jax.nn.relu, X)
    assert relu.primitive.name.startswith("custom_jvp") and not internals.is_opaque(relu)


def test_only_a_scan_with_a_state_is_a_recursion():
    def lengths(function):
        return [internals.recursion_length(e) for e in jax.make_jaxpr(function)(np.ones(7)).eqns]

    assert max(lengths(lambda x: jax.lax.scan(lambda a, b: (a + b, a), 0.0, x))) == 7
    assert not any(lengths(lambda x: jax.lax.map(jnp.exp, x)))
