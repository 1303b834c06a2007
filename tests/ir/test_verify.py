import dataclasses

import numpy as np
import pytest

import autopar as ap
from autopar.ir.program import Op, Program, Value
from autopar.ir.verify import verify

MESH = ap.make_mesh(x=2)
WHOLE, SPLIT = ap.TensorDistAttr(MESH, [None]), ap.TensorDistAttr(MESH, ["x"])
ELSEWHERE = ap.TensorDistAttr(ap.ProcessMesh([2, 3], ["x"]), [None])
A, B, C = (Value((4,), np.dtype("float32")) for _ in range(3))


def negate(operand, result, dist_attr=None):
    return Op("neg", (operand,), (result,), dist_attr=dist_attr)


def laid_out(operand, result):
    return Program(
        (A,), (negate(A, B, ap.OpDistAttr(MESH, (operand,), (result,))),), (B,), (WHOLE,)
    )


@pytest.mark.parametrize(
    ("program", "match"),
    [
        (Program((A,), (negate(B, C), negate(A, B)), (C,)), "uses operand 0 before it is defined"),
        (Program((A,), (negate(A, B), negate(A, B)), (B,)), "already defined"),
        (Program((A,), (), (B,)), "Output 0 of the program is never defined"),
        (Program((A,), (negate(A, B),), (B,), (WHOLE,)), "has no dist attr"),
        (laid_out(SPLIT, SPLIT), r"takes operand 0 as .*\[x\].*but it is .*\[-\]"),
        (laid_out(WHOLE, ELSEWHERE), r"has a tensor on ProcessMesh\(\[2, 3\]"),
    ],
)
def test_broken_programs(program, match):
    with pytest.raises(ap.ProgramError, match=match):
        verify(program)


def test_programs_are_immutable():
    program = verify(laid_out(WHOLE, WHOLE))
    with pytest.raises(dataclasses.FrozenInstanceError):
        program.ops[0].name = "abs"
