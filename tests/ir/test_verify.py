import dataclasses
import itertools

import numpy as np
import pytest

import autopar as ap
from autopar.ir.program import Op, Program, Value
from autopar.ir.site import JobKind, Phase, Site
from autopar.ir.verify import Form, verify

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


@pytest.mark.parametrize(
    ("op", "form", "match"),
    [
        (Op("loop_reduce", (A,), (B,)), Form.TRACED, "cannot be in a program of the form TRACED"),
        (Op("fence", (A,), (B,)), Form.LOOPED, "cannot be in a program of the form LOOPED"),
        (Op("loop_reduce", (A,), (B,)), Form.FINISHED, "cannot be in"),
        (negate(A, B).replace(site=Site(Phase(0, True))), Form.TRACED, "has the site"),
        (negate(A, B).replace(site=Site(stage=1)), Form.LOOPED, "has the site"),
        (laid_out(WHOLE, WHOLE).ops[0], Form.STAGED, "has a dist attr"),
        (negate(A, B), Form.LAID_OUT, "has no dist attr"),
    ],
)
def test_a_program_of_another_form(op, form, match):
    with pytest.raises(ap.ProgramError, match=match):
        verify(Program((A,), (op,), (B,)), form)


@pytest.mark.parametrize("changed", ["the input", "the producer's layout", "the producer's stage"])
def test_an_op_that_a_pass_kept_is_checked_against_what_it_changed(changed):
    first = laid_out(WHOLE, WHOLE).ops[0]
    before = verify(Program((A,), (first, negate(B, C, first.dist_attr)), (C,), (WHOLE,)))
    changes = {
        "the input": {"input_attrs": (SPLIT,)},
        "the producer's layout": {"ops": (*laid_out(WHOLE, SPLIT).ops, before.ops[1])},
        "the producer's stage": {"ops": (first.replace(site=Site(stage=1)), before.ops[1])},
    }
    with pytest.raises(ap.ProgramError, match="operand 0"):
        verify(before.replace(**changes[changed]), before=before)


def test_sites_sort_in_the_order_in_which_they_run():
    loop = Phase(0, is_loop=True)
    jobs = [("FORWARD", 0), ("FORWARD", 2), ("FUSED", 4), ("BACKWARD", 2), ("BACKWARD", 0)]
    sites = [Site(), *(Site(loop, 0, JobKind[kind], n) for kind, n in jobs), Site(Phase(1))]
    assert sorted(sites, reverse=True) == sites[::-1]
    assert all(a <= b and b > a and b >= a for a, b in itertools.pairwise(sites))
