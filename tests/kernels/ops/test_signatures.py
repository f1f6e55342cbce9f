"""What `help()`, `inspect.signature` and a type checker say of ops is true."""

import inspect
import pydoc
import re
import subprocess
import sys

import numpy as np
import pytest

import millstream as ms
from millstream import ops
from millstream.memory.operators import OP_METHODS

OPS = {
    f"{prefix}.{name}": member
    for prefix, module in [("ops", ops), ("ops.fft", ops.fft), ("ops.linalg", ops.linalg)]
    for name in module.__all__
    if callable(member := getattr(module, name)) and name != "from_ufunc"
}


def example(op, cases):
    """Arguments for the parameters that have no default."""
    x, signature = cases.stream.upload(np.eye(2)), inspect.signature(op)
    ids, row = x.astype("int64"), x[0]
    special = {
        **dict.fromkeys(["gcd", "lcm", "ldexp", "left_shift", "right_shift"], (ids, ids)),
        **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], (ids, ids)),
        **dict.fromkeys(["invert", "bitwise_count"], (ids,)),
        **dict.fromkeys(["zeros", "ones", "arange"], (2,)),
        "atomic_clean": (x,),
        "bincount": (ids[0],),
        "einsum": ("ij", x),
        "scatter_add": (x, ids[0], 2),
        "searchsorted": (row, x),
        "sliding_window_view": (row, 1),
        "where": (x, x, x),
        **dict.fromkeys(["cumulative_sum", "cumulative_prod"], (row,)),
        "linalg.cross": (ops.ones(3),) * 2,
        "linalg.outer": (row, row),
    }
    values = {"indices": ids, "key": ids, "dtype": "f", "shape": (2, 2), "arrays": [x, x]}
    values |= dict.fromkeys(["axis", "axis1", "axis2", "pad_width", "repeats", "reps", "shift"], 1)
    values |= {"n": 2, "q": 0.5}
    required = [each.name for each in signature.parameters.values() if each.default is each.empty]
    return special.get(op.__name__) or [values.get(each, x) for each in required]


def call_with_every_default(function, args):
    signature = inspect.signature(function)
    bound = signature.bind(*args)
    bound.apply_defaults()
    function(*bound.args, **bound.kwargs)
    by_name = {
        name: bound.arguments[name]
        for name, each in signature.parameters.items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    }
    if len(by_name) == len(signature.parameters):
        function(**by_name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
async def test_every_op_and_method_takes_what_its_signature_says(cases):
    for op in OPS.values():
        call_with_every_default(op, example(op, cases))
    for name in OP_METHODS:
        first, *others = example(getattr(ops, name), cases)
        call_with_every_default(getattr(first, name), others)


def test_a_signature_has_the_keywords_that_every_op_takes():
    def names(function):
        return " ".join(inspect.signature(function).parameters)

    assert names(ops.sum) == "x axis dtype out keepdims stream"
    assert names(ms.Buffer.sum) == "self axis dtype out keepdims stream"
    assert names(ops.scatter_add) == "values ids size out add_to stream"
    assert names(ops.copyto) == "dst src casting where stream"
    assert str(inspect.signature(ops.add)) == "(x1, x2, /, out=None, *, dtype=None)"
    assert str(inspect.signature(ops.zeros)) == "(shape, dtype=None, *, out=None)"


def test_help_shows_the_signature():
    for function, line in [
        (ops.linalg.norm, r"norm\(\s*x,\s+ord=None,\s+axis=None,\s+keepdims=False,"),
        (ops.ones, r"ones\(shape, dtype=None,"),
        (ms.Buffer.cumsum, r"cumsum\(self, axis=None, dtype=None, out=None"),
    ]:
        assert re.search(f"{line}.*stream=", pydoc.plain(pydoc.render_doc(function)), re.DOTALL)


def test_an_op_on_a_class_stays_an_op():
    class Layer:
        activation = ops.gelu

    assert Layer().activation is ops.gelu


OPERATORS = [
    *(f"x {sign} 1" for sign in ["+", "-", "*", "/", "//", "%", "**", "<", "<=", "==", "!="]),
    *(f"1 {sign} x.astype(int)" for sign in ["+", "&", "|", "^", "<<", ">>"]),
    *["x @ x", "-x", "+x", "abs(x)", "~(x > 0)", "divmod(x, 2)", "divmod(2, x)", "x.__iadd__(1)"],
    *["x[0]", "x[x > 0]", "x.T", "x.mT", "x.real", "x.imag", "x.reshape(4)", "next(iter(x))"],
    *["x.nonzero()", "x.sort()", "x.fill(1)"],
    *["ops.unique(x, return_counts=True)", "ops.unique(x, axis=0)", "ops.atomic_clean(x, x + 1)"],
    *["ops.linalg.svd(x, compute_uv=False)", "ops.linalg.svd(x, False)", "ops.linalg.eigh(x)[0]"],
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
async def test_mypy_infers_the_type_that_each_call_returns(cases, tmp_path, pytestconfig):
    pytest.importorskip("mypy")
    found = {}
    for path, op in [*OPS.items(), *((f"x.{name}", getattr(ops, name)) for name in OP_METHODS)]:
        args = example(op, cases)
        spelled = ["x" if isinstance(each, ms.Buffer | list) else repr(each) for each in args]
        found[f"{path}({', '.join(spelled[path.startswith('x.') :])})"] = op(*args)
    for code in OPERATORS:
        found[code] = eval(code, {"ops": ops, "x": cases.stream.upload(np.eye(2))})

    script = tmp_path / "use.py"
    lines = "".join(f"    reveal_type({code})\n" for code in found)
    script.write_text(f"from millstream import Buffer, ops\n\ndef use(x: Buffer) -> None:\n{lines}")
    cache = pytestconfig.rootpath / ".mypy_cache"  # Which `make check` shares.
    config = pytestconfig.rootpath / "pyproject.toml"
    command = [sys.executable, "-m", "mypy", "--config-file", config, "--cache-dir", cache, script]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr

    revealed = re.findall(r'Revealed type is "(.*)"', re.sub(r"(\w+\.)+(?=\w)", "", run.stdout))
    for (code, result), said in zip(found.items(), revealed, strict=True):
        if isinstance(result, tuple):
            named = "" if type(result) is tuple else f", fallback={type(result).__name__}"
            exact = f"tuple[{', '.join(['Buffer'] * len(result))}{named}]"
            assert said in (exact, "tuple[Buffer, ...]"), code
        else:
            assert said == ("None" if result is None else "Buffer"), code
