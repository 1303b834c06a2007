"""Rules for FFTs and linear algebra, which work on trailing dimensions and map over the rest."""

from autopar.ir.primitives import family
from autopar.ir.program import Op
from autopar.rules.registry import register_rule
from autopar.rules.rule import Rule, factors

_MATRIX_OPS = family("""
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr schur
    svd symmetric_product triangular_solve tridiagonal
""")


def _mapped(op: Op, core: int, is_linear: bool = False) -> Rule:
    """The rule of an op on the last `core` dimensions of operand 0. The others can be sharded."""
    batch = factors(op.inputs[0].shape[: op.inputs[0].ndim - core])
    operands, results = (
        [[*batch, *[None] * (value.ndim - len(batch))] for value in values]
        for values in (op.inputs, op.outputs)
    )
    return Rule(operands, results, linear_in=[{0}] if is_linear else [])


@register_rule("fft")
def _fft(op: Op) -> Rule:
    return _mapped(op, len(op.params["fft_lengths"]), is_linear=True)


@register_rule(*_MATRIX_OPS)
def _of_matrices(op: Op) -> Rule:
    return _mapped(op, 2)


@register_rule("lu_pivots_to_permutation", "tridiagonal_solve")
def _of_vectors(op: Op) -> Rule:
    return _mapped(op, 1)
