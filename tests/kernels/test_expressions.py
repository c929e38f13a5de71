"""Every row of the expression table against NumPy, as scalars and as vectors."""

import numpy as np
import pytest

from graphconv.kernels.common.dtypes import BFLOAT16, BOOL, KERNEL_NAMES, is_float
from graphconv.kernels.common.expression import (
    ACTIVATIONS,
    OPERATIONS,
    Number,
    Operand,
    apply,
    cast,
    evaluate,
    render,
    substitute,
    terms,
    value_type,
)
from graphconv.kernels.common.source import source_text
from graphconv.scheduler.plan.tasks import Node, Program, Role, TaskGraph, read, write
from tests.support import serial
from tests.support.views import LONG

F16, F32, F64, I8 = map(np.dtype, ("f2", "f4", "f8", "i1"))
WIDTHS = (1, 4) if LONG else (1 if serial.target().device.is_gpu else 4,)
COUNT = 4096


def run(expressions, arrays, width):
    """All the expressions in one program, since compiling is most of the time."""
    tasks, source, lines, parameters, arguments = TaskGraph(), "", [], [], []

    def access(verb, dtype, name, *value):
        head = (
            f"{verb}_VECTOR({KERNEL_NAMES[dtype]}, {width}"
            if width > 1
            else f"{verb}({KERNEL_NAMES[dtype]}"
        )
        return ", ".join([head, f"{name} + get_global_id(0) * {width}", *value]) + ")"

    def declare(name, dtype, role, use):
        parameters.append(f"global STORAGE({KERNEL_NAMES[dtype]}) *{name}")
        arguments.append(use(tasks.tensor(name, (COUNT,), dtype, role)))

    for i, array in enumerate(arrays):
        declare(f"x{i}", array.dtype, Role.INPUT, read)
    for i, expression in enumerate(expressions):
        function = render(expression, f"f{i}", (width,))
        source += function.source
        declare(f"y{i}", expression.dtype, Role.OUTPUT, write)
        values = [access("LOAD", o.dtype, f"x{o.index}") for o in function.operands]
        lines += [
            f"const uint n{i}[] = {{{''.join(f'{word}u, ' for word in function.numbers)} 0}};",
            f"const VECTOR({value_type(expression.dtype)}, {width}) v{i} = ",
            f"    f{i}_{width}({', '.join([*values, f'n{i}'])});",
            access("STORE", expression.dtype, f"y{i}", f"v{i}") + ";",
        ]
    body = "\n".join(lines)
    source += source_text("common/walk.cl") + f"kernel void f({', '.join(parameters)}) {{{body}}}"
    code = Program(source, (("WIDE", "0"),))
    tasks.add(Node("f", "map", code, "f", tuple(arguments), (COUNT // width,), (1,)))
    return list(serial.run(tasks, {f"x{i}": array for i, array in enumerate(arrays)}).values())


def samples(dtype, seed):
    random = np.random.default_rng(seed)
    if dtype == BOOL:
        return random.random(COUNT) < 0.5
    if is_float(dtype):
        edges = [0, 1, 2, 3, 0.5, 49, 7, np.inf, np.nan, 3e38, 6e4, 88.5, 89, 104, 1e-40, 1e-7]
        sizes = np.concatenate(
            [
                np.exp(random.uniform(-30, 30, COUNT // 8)),
                random.uniform(0, 110, COUNT // 8),
                random.uniform(0, 15, COUNT // 4),
                random.uniform(0, 3, COUNT // 4),
                random.choice(edges, COUNT // 4),
            ]
        )
        with np.errstate(over="ignore"):
            return (sizes * random.choice([-1, 1], COUNT)).astype(dtype)
    limits = np.iinfo(dtype)
    edges = np.array([limits.min, limits.max, 0, 1, 2, 3, 7, 40, 70], dtype)
    values = random.integers(limits.min, limits.max, COUNT, dtype, endpoint=True)
    values[::2] = random.choice(np.concatenate([edges, -edges]), COUNT // 2)
    return values


def assert_close(found, wanted, name, ulps):
    if not is_float(found.dtype) or not ulps:
        wide = float if is_float(found.dtype) else found.dtype
        np.testing.assert_array_equal(found.astype(wide), wanted.astype(wide), name)
        return
    epsilon = 2.0**-7 if found.dtype == BFLOAT16 else float(np.finfo(found.dtype).eps)
    tiny = {F16: 2.0**-24, BFLOAT16: 1e-35, F32: 1e-42, F64: 1e-300}[found.dtype]
    np.testing.assert_allclose(
        found.astype(float), wanted.astype(float), ulps * epsilon, tiny, err_msg=name
    )


EXACT = {"add", "subtract", "multiply", "divide", "sqrt", "maximum", "minimum", "clip", "where"}
CONDITION = {"gelu_tanh": 200, "power": 16}
"""In last bits: where the function itself magnifies a rounding, or OpenCL promises no more."""


def supported(dtypes):
    return [d for d in dtypes if d != F64 or serial.target().device.has_float64]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("dtype", supported(KERNEL_NAMES) if LONG else [F32, I8], ids=str)
def test_every_operation(dtype, width):
    arrays = [*(samples(dtype, seed) for seed in range(3)), samples(BOOL, 3)]
    *values, condition = (Operand(i, array.dtype) for i, array in enumerate(arrays))
    cases = {
        name: apply(name, *[condition] * row.conditions, *values[: row.arity - row.conditions])
        for name, row in OPERATIONS.items()
        if row.template(dtype)
    }
    for (name, case), found in zip(cases.items(), run(cases.values(), arrays, width), strict=True):
        ulps = 1 if dtype.itemsize == 2 else CONDITION.get(name, 5)
        if name.startswith("gelu") and dtype == F64:
            ulps = 2000  # the tail magnifies a rounding by up to 700, in the reference too
        assert_close(found, evaluate(case, arrays), name, 0 if name in EXACT else ulps)


@pytest.mark.parametrize("width", WIDTHS)
def test_activations_of_16_bits(width):
    arrays = [samples(F16, 0), samples(BFLOAT16, 0)]
    cases = [apply(name, Operand(i, a.dtype)) for i, a in enumerate(arrays) for name in ACTIVATIONS]
    for case, found in zip(cases, run(cases, arrays, width), strict=True):
        assert_close(found, evaluate(case, arrays), f"{case.operation} {case.dtype}", 1)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("source", supported(KERNEL_NAMES) if LONG else [F32], ids=str)
def test_casts(source, width):
    arrays = [samples(source, 0)]
    if source == F64:
        arrays[0][0] = 1 + 2.0**-11 + 2.0**-40  # a tie for float16 once rounded to float32
    cases = [cast(cast(Operand(0, source), dtype), F32) for dtype in supported(KERNEL_NAMES)]
    for case, found in zip(cases, run(cases, arrays, width), strict=True):
        assert_close(found, evaluate(case, arrays), str(case), 0)


@pytest.mark.parametrize("width", WIDTHS)
def test_fusion_skips_no_wrap_and_no_cast(width):
    arrays = [np.resize(np.array([100, -100, 3], I8), COUNT), np.full(COUNT, 2048, F16)]
    small, half = Operand(0, I8), Operand(1, F16)
    cases = [
        apply("relu", apply("add", small, small)),
        cast(apply("add", half, 1), F32),
        apply("equal", apply("add", half, 1), half),
        apply("add", cast(small, "i8"), 2**62 + 1),
    ]
    wrapped, rounded, equal, wide = run(cases, arrays, width)
    assert wrapped[:3].tolist() == [0, 56, 6]
    assert (rounded[0], equal[0], wide[0]) == (2048, True, 2**62 + 101)


def test_numbers_are_no_part_of_the_program():
    x = Operand(0, F32)
    one, other = (render(apply("clip", x, low, 6), "f") for low in (6, -1))
    assert one.source == other.source
    assert one.numbers != other.numbers
    assert Number(np.nan, F32) == Number(np.nan, F32)
    assert Number(0.0, F32) != Number(-0.0, F32)


def test_deep_shared_terms_cost_their_count():
    def squares():
        x = Operand(0, F32)
        for _ in range(3000):
            x = apply("multiply", x, x)
        return x

    assert squares() == squares()
    assert len(terms(substitute(squares(), {0: apply("abs", Operand(1, F32))}))) == 3002


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("add", Operand(0, F32), Operand(1, F16)), "got float16 where it needs float32"),
        (("exp", Operand(0, I8)), "does not take int8"),
        (("add", Operand(0, I8), 300), "int8 cannot hold the number 300"),
        (("add", Operand(0, I8), 0.5), "int8 cannot hold the number 0.5"),
        (("where", Operand(0, F32), Operand(0, F32), 0), "needs bool"),
    ],
)
def test_wrong_types_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        apply(*arguments)
