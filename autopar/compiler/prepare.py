"""The first pass: names the traced ops, and runs the user's own passes on them."""

from collections.abc import Callable

from autopar.compiler.microbatch.split import keep_losses
from autopar.errors import ProgramError
from autopar.ir.edit import require_same_types
from autopar.ir.program import Program
from autopar.ir.struct_names import name_by_weights
from autopar.ir.verify import Form, verify
from autopar.tracing.request import Request
from autopar.tracing.step import TracedStep


def prepare(request: Request, step: TracedStep) -> Program:
    """The traced program with struct names, after the user's passes, and with its loss kept."""
    program = step.traced.program
    program = name_by_weights(program, step.boundary.weight_paths(program))
    for users_pass in request.passes:
        program = _run_users_pass(users_pass, program)
    return keep_losses(program)


def _run_users_pass(users_pass: Callable[[Program], Program], program: Program) -> Program:
    """Runs one, and raises unless it gives a valid program with the same input and output types."""
    name = f"The pass {getattr(users_pass, '__name__', users_pass)}"
    result = users_pass(program)
    if not isinstance(result, Program):
        raise ProgramError(f"{name} must return a Program, but returned {result!r}.")
    require_same_types(result.inputs, program.inputs, f"{name}: its inputs")
    require_same_types(result.outputs, program.outputs, f"{name}: its outputs")
    try:
        return verify(result.replace(keep_alive=program.keep_alive), Form.TRACED)
    except ProgramError as error:
        raise ProgramError(f"{name} broke the program. {error}") from None
