"""Libraries that patch JAX's dots, as qwix does to add adapters or to quantize. They miss a collective layer's."""

import inspect
import pkgutil

import jax

QWIX = "qwix"


def interceptor() -> str | None:
    """Return the name of the library that has replaced `lax.dot_general` or `jnp.einsum`, or its code, if one has."""
    authors = (_author_of(function) for function in (jax.lax.dot_general, jax.numpy.einsum))
    return next((author for author in authors if author not in ("jax", "jaxlib")), None)


def interceptor_of_this_layer() -> str | None:
    """Return `interceptor()`, or None where qwix says that none of its rules matches the running module."""
    name = interceptor()
    if name == QWIX:
        current_rule = pkgutil.resolve_name("qwix.pallas:get_current_rule")
        if not (current_rule("dot_general") or current_rule("einsum")):
            return None
    return name


def refuse_a_rule_of_qwix() -> None:
    """Raise if a rule of qwix matches a layer of our own, which has no plain dot to hand over.

    Other libraries cannot be asked for their rules.
    """
    if interceptor_of_this_layer() == QWIX:
        raise NotImplementedError(
            "A rule of qwix matches this layer of te_cgemm, whose dots qwix cannot adapt or quantize. Leave the module "
            "out of the rule's module_path, or use a stock Flax layer with te_cgemm.collective_dot_general."
        )


def _author_of(function: object) -> str:
    """Return the function's library. This goes by the code's file, because qwix puts its code into JAX's function."""
    code = getattr(function, "__code__", None)
    if code and code.co_filename.startswith(jax.__path__[0]):
        return "jax"
    module = inspect.getmodule(code or type(function))
    return module.__name__.partition(".")[0] if module else "another library"
