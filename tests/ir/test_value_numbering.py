"""Which values count as duplicates."""

import numpy as np

from autopar.ir.program import Value
from autopar.ir.trace import trace_on_axes
from autopar.ir.value_numbering import first_equals
from tests.oracle import scaling


def test_primitives_that_only_have_the_same_name_give_different_values():
    double, triple = scaling(2.0), scaling(3.0)
    inputs = [Value((4,), np.dtype("float32"))]
    program = trace_on_axes(lambda x: [double(x), triple(x), double(x)], inputs, [])
    first, _, last = program.outputs
    assert first_equals(program) == {last: first}
