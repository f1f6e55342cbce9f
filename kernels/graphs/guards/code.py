"""The names that a function's code uses, read from its bytecode."""

import dis
import functools
import re
import types
from collections.abc import Iterator, Sequence

import attrs

_OUTER = {"LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME"}
_OUTER |= {"LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF", "LOAD_FROM_DICT_OR_GLOBALS"}
_OUTER_WRITES = {"DELETE_DEREF", "DELETE_GLOBAL", "STORE_DEREF", "STORE_GLOBAL"}
_ATTRIBUTE_READS = {"LOAD_ATTR", "LOAD_METHOD"}
_ATTRIBUTE_WRITES = {"DELETE_ATTR", "STORE_ATTR"}
_SILENT = {"EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL"}
_FIELD_IN_TEMPLATE = re.compile(r"\{\w*\.\w")  # As in "{0.rate}".format(model).

Path = tuple[str, ...]
"""A global or a variable of a closure, and the attributes that are then read from it in a row."""


@attrs.define
class Uses:
    """Of one code object, and of those nested in it."""

    # With whether the code may do more with the path's last value than ask `isinstance` about it.
    paths: dict[Path, bool] = attrs.field(factory=dict)
    attributes: set[str] = attrs.field(factory=set)
    strings: set[str] = attrs.field(factory=set)
    imports: set[tuple[str, int]] = attrs.field(factory=set)  # With how many dots each begins.
    reflects: bool = False  # Whether it may use attributes that it doesn't name.
    formats: bool = False  # Whether it may turn any object into text.
    compares: bool = False  # Whether it may compare one whole object with another.


@functools.lru_cache(maxsize=1024)
def uses_of(code: types.CodeType) -> Uses:
    uses = Uses()
    for each in _nested(code):
        _scan([step for step in dis.get_instructions(each) if step.opname not in _SILENT], uses)
    return uses


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _scan(steps: Sequence[dis.Instruction], uses: Uses) -> None:
    only_tested = -1  # Where the class begins, in the latest call of `isinstance`.
    for at, step in enumerate(steps):
        name, value = step.opname, step.argval
        if name in _OUTER and not value.startswith("@"):  # Those are from pytest's asserts.
            second = _after_operand(steps, at + 1)
            if value in ("getattr", "hasattr", "setattr") and _is_literal(steps, second):
                uses.attributes.add(steps[second].argval)
                continue
            if value == "isinstance" and _is_call(steps, _after_operand(steps, second)):
                only_tested = second
            path = tuple(each.argval for each in steps[at : _after_operand(steps, at)])
            uses.paths[path] = uses.paths.get(path, False) or at != only_tested
        elif name in _OUTER_WRITES:
            uses.paths.setdefault((value,), False)
        elif name in _ATTRIBUTE_READS or name in ("IMPORT_FROM", "LOAD_SUPER_ATTR"):
            uses.attributes.add(value)
            uses.reflects |= value in ("__dict__", "__getattr__", "__getattribute__")
            uses.formats |= value in ("format", "format_map")
        elif name in _ATTRIBUTE_WRITES:
            uses.attributes |= {value, "__setattr__", "__delattr__"}
        elif name == "IMPORT_NAME":
            uses.imports.add((value, steps[at - 2].argval))
        elif name == "LOAD_CONST":
            texts = value if isinstance(value, tuple | frozenset) else (value,)
            uses.strings.update(each for each in texts if isinstance(each, str))
            uses.reflects |= isinstance(value, str) and bool(_FIELD_IN_TEMPLATE.search(value))
        elif name == "MATCH_CLASS":
            uses.reflects = True
        elif name.startswith("FORMAT_") or (name == "BINARY_OP" and step.argrepr == "%"):
            uses.formats = True
        elif name in ("COMPARE_OP", "CONTAINS_OP"):
            uses.compares |= not _is_constant(steps[at - 1])


def _after_operand(steps: Sequence[dis.Instruction], at: int) -> int:
    """The end of a variable, and of the attributes read from it in a row, that begins `at`."""
    if at >= len(steps) or not (steps[at].opname in _OUTER or "LOAD_FAST" in steps[at].opname):
        return len(steps)
    at += 1
    while steps[at].opname in _ATTRIBUTE_READS and not steps[at].is_jump_target:
        at += 1
    return at


def _is_literal(steps: Sequence[dis.Instruction], at: int) -> bool:
    """Whether a string stands here as a whole argument, with at most a constant after it."""
    if at >= len(steps) or steps[at].opname != "LOAD_CONST" or type(steps[at].argval) is not str:
        return False
    if _is_constant(steps[at + 1]):
        return _is_call(steps, at + 2, 3)
    return _is_call(steps, at + 1)


def _is_call(steps: Sequence[dis.Instruction], at: int, arguments: int = 2) -> bool:
    return at < len(steps) and steps[at].opname == "CALL" and steps[at].arg == arguments


def _is_constant(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
