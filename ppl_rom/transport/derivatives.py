"""Tell a real lack of derivatives, which samplers work around, from a bug, which they must not hide."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import jax

# JAX has no exception type for this. It raises NotImplementedError for a missing rule, and else uses words.
_REFUSAL = re.compile(
    "callbacks do not support (JVP|transpose)"
    "|Reverse-mode differentiation does not work"  # of a while loop
    "|can't apply forward-mode autodiff"  # to a custom_vjp, such as odeint or diffrax's default
    "|Linearization failed to produce known values"
    "|cannot be (reverse-mode )?(auto)?differentiated"  # foreign functions, and Equinox's marks
    "|required for backwards mode"  # a custom linear solve without its transpose
    "|gradient with respect to .* not supported",  # special functions, in some of their arguments
    re.IGNORECASE,
)


def lacks_derivative(error: BaseException) -> bool:
    """True if `error`, raised while a function was differentiated, says that it has no such derivative."""
    if isinstance(error, jax.errors.JAXTypeError):  # a misused tracer; the message may quote any code
        return False
    return isinstance(error, NotImplementedError) or bool(_REFUSAL.search(str(error)))


@contextmanager
def if_differentiable() -> Iterator[None]:
    """Leave the block quietly if it meets a lack of derivatives. Any other error is raised."""
    try:
        yield
    except Exception as error:
        if not lacks_derivative(error):
            raise
