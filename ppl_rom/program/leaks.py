"""Detecting derivative rules that close over traced data, which JAX can't differentiate."""

import jax
import numpy as np

from ppl_rom.device import jit
from ppl_rom.program.flat import Program
from ppl_rom.transport.derivatives import lacks_derivative
from ppl_rom.types import Arrays


def gradient_needs_values(program: Program, data: Arrays) -> bool:
    """Tell whether the gradient fails while `data` is traced. The program should then take it as constants.

    JAX traces a custom rule after the trace that it was made in has ended. `odeint` turns the floats that
    its function closes over into arguments, but not the integers; a user's own rule turns none.
    """
    if not data or not program.graph.hasher.met_tracers:
        return False
    gradient = jax.grad(lambda z, data: program.graph(z, data)["terms"].sum())
    try:
        jit(gradient).lower(np.zeros(program.dim, program.dtype), data)
    except (TypeError, ValueError, NotImplementedError) as error:
        return not lacks_derivative(error)
    return False
