"""Finding the line of a user's hook that is at fault. Compiled code has no traceback to tell."""

import dis
import inspect
import linecache
import traceback
from collections.abc import Callable
from typing import Any, cast

from numba.core import compiler_machinery, ir

from cascade.errors import place

_STATE = 2  # its position among a hook's arguments


@compiler_machinery.register_pass(mutates_CFG=False, analysis_only=False)
class NoteLines(compiler_machinery.FunctionPass):  # type: ignore[misc]
    """Before each line, sets the state's `running_line`. It is relative, so that a hook that moves keeps its runs."""

    _name = "cascade_note_lines"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function, code = state.func_ir, state.func_id.code
        if code.co_argcount <= _STATE:
            return False
        entry = function.blocks[min(function.blocks)]
        policy_state = entry.scope.make_temp(entry.loc)
        for block in function.blocks.values():
            statements, block.body, line = block.body, [], None
            for statement in statements:
                where, value = statement.loc, getattr(statement, "value", None)
                is_preamble = isinstance(value, ir.Arg) or getattr(value, "op", None) == "phi"
                if where.line != line and where.filename == code.co_filename and not is_preamble:
                    line, number = where.line, block.scope.make_temp(where)
                    block.append(ir.Assign(ir.Const(line - code.co_firstlineno, where), number, where))
                    block.append(ir.SetAttr(policy_state, "running_line", number, where))
                block.append(statement)
        entry.prepend(ir.Assign(ir.Arg(function.arg_names[_STATE], _STATE, entry.loc), policy_state, entry.loc))
        return True


def described(hook: object, line: int | None = None) -> str:
    """Its name and that line's place, or else where it is defined, for a message."""
    if (code := _code_of(hook)) is None:
        return repr(_function_of(hook))
    return f"`{code.co_name}` ({place(code.co_filename, line or code.co_firstlineno)})"


def quoted(hook: object, line: int | None) -> str:
    """To end a message with."""
    text = linecache.getline(_code_of(hook).co_filename, line).strip() if line else ""
    return f" The line is: {text:.200}" * bool(text)


def running_line(hook: object, lines_down: int) -> int | None:
    return code.co_firstlineno + lines_down if (code := _code_of(hook)) else None


def raising_line(hook: object, error: BaseException) -> int | None:
    """Of a hook that Python ran."""
    lines = (line for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code is _code_of(hook))
    return next(lines, None)


def line_naming(hook: object, name: str) -> int | None:
    return next(iter(_lines(hook, lambda step: "ATTR" in step.opname and step.argval == name)), None)


def returning_line(hook: object) -> int | None:
    """None if it returns in several places."""
    lines = _lines(hook, lambda step: step.opname.startswith("RETURN"))
    return lines[0] if len(set(lines)) == 1 else None


def rejected_line(hook: object, error: BaseException) -> int | None:
    """That Numba could not compile."""
    where, code = getattr(error, "loc", None), _code_of(hook)
    return where.line if where and code and where.filename == code.co_filename else None


def _lines(hook: object, is_wanted: Callable[[dis.Instruction], bool]) -> list[int | None]:
    steps = dis.get_instructions(code) if (code := _code_of(hook)) else ()
    return [step.positions.lineno for step in steps if step.positions and is_wanted(step)]


def _function_of(hook: object) -> Any:
    return inspect.unwrap(cast(Any, getattr(hook, "own_function", hook)))


def _code_of(hook: object) -> Any:
    return getattr(_function_of(hook), "__code__", None)
