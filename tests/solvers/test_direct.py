"""The depthwise and direct kernels. Forcing a GPU back end forces the GPU's form of depthwise."""

from dataclasses import replace

import numpy as np
import pytest

from graphconv.kernels.common.target import Target
from graphconv.kernels.direct.cpu.lanes import IMAGES, PACKETS
from graphconv.problem.accuracy import deviation, error_limit
from graphconv.problem.problem import DIRECTIONS
from graphconv.problem.reference import reference
from graphconv.selection.candidates import tuning_choices
from graphconv.selection.choose import choose
from graphconv.selection.request import make_request, solver_named
from tests.solvers.test_epilogue import assert_gated
from tests.support import serial
from tests.support.convolutions import (
    LAYOUTS,
    assert_right,
    integer_operands,
    make_problem,
    random_problem,
    run,
    run_with_residual,
)
from tests.support.devices import AVX2_CPU, H100
from tests.support.markers import long

both_forms = pytest.mark.parametrize("backend", ["cpu", "portable"])
both_layouts = pytest.mark.parametrize("layout", LAYOUTS)
every_direction = pytest.mark.parametrize("direction", DIRECTIONS)


def target_for(backend, **limits):
    target = serial.target(backend=backend)
    return replace(target, device=replace(target.device, **limits))


def direct(problem, target, limit=None):
    is_depthwise = make_request(problem, target, (), None).conv.channels == 1
    solver = "depthwise" if is_depthwise else "direct"
    return choose(problem, target, solver=solver, workspace_limit=limit)


def first_node(choice):
    return next(iter(choice.tasks.nodes.values()))


def checked(problem, target, limit=None):
    """Its first node, once the whole has been found exact."""
    choice = direct(problem, target, limit)
    assert_right(problem, choice, integer_operands(problem, np.random.default_rng(0)))
    return first_node(choice)


def square(direction, groups, sizes, taps, dtype="float32", **options):
    options |= {"groups": groups, "bias": direction == "forward"}
    return make_problem(direction, 2, groups, groups, sizes, (taps,) * len(sizes), dtype, **options)


@both_forms
@both_layouts
@every_direction
def test_any_rank_stride_dilation_and_multiplier(backend, layout, direction):
    rng = np.random.default_rng(0)
    for rank, multiplier in [(2, 1), (3, 1), (2, 3), (3, 3)]:
        sizes = {"groups": 19, "c": 19, "k": 19 * multiplier, "taps": (2, 4, 1)[:rank]}
        options = {"rank": rank, "layout": layout, "transposed": False}
        checked(random_problem(rng, direction, **sizes, **options), target_for(backend))


@both_forms
@pytest.mark.parametrize(
    ("direction", "layout", "dtype", "taps", "stride"),
    [
        ("forward", "NHWC", "float16", 3, 2),
        ("backward_data", "NHWC", "bfloat16", 3, 2),
        ("backward_weights", "NHWC", "float16", 7, 1),
        ("forward", "NCHW", "float64", 5, 1),
        ("backward_data", "NCHW", "float32", 4, 2),
        ("backward_weights", "NCHW", "float32", 3, 2),
        pytest.param("forward", "NHWC", "int8", 3, 1, marks=long),
    ],
)
def test_small_filters_with_any_padding(backend, direction, layout, dtype, taps, stride):
    for padding in (0, 4, ((9, 1), (4, 6))):
        options = {"stride": stride, "padding": padding, "layout": layout}
        checked(square(direction, 148, (15, 20), taps, dtype, **options), target_for(backend))


@pytest.mark.parametrize("limit", [None, 0])
@pytest.mark.parametrize(
    ("groups", "sizes", "taps", "stride"),
    [(35, (9, 107), 3, 1), (16, (4, 5, 2), 3, 1), (1500, (230,), 3, 1), (70, (7, 110), 3, 2)],
)
def test_a_weight_gradient_reads_channels_last_in_place(groups, sizes, taps, stride, limit):
    for padding in (1, 5):
        options = {"stride": stride, "padding": padding, "layout": "NHWC"}
        problem = square("backward_weights", groups, sizes, taps, **options)
        assert checked(problem, target_for("cpu"), limit).kernel == "depthwise_weights_in_place"


@every_direction
@pytest.mark.parametrize(("taps", "stride"), [(15, 1), pytest.param(16, 2, marks=long)])
def test_a_long_filter_of_one_row_is_read_in_place(direction, taps, stride):
    for size, padding in [(131, 7), (5, 20)]:
        problem = square(
            direction, 150, (size,), taps, stride=stride, padding=padding, layout="NHWC"
        )
        assert checked(problem, target_for("cpu")).kernel.endswith("in_place")


def test_strips_roll_through_any_rows():
    target = target_for("portable", compute_units=1, is_gpu=True)
    for rows, dilation, padding in [(30, 1, 2), (150, 1, 9), (61, 2, 0)]:
        options = {"padding": padding, "dilation": dilation, "layout": "NHWC"}
        node = checked(square("forward", 64, (rows, 32), 5, "float16", **options), target)
        assert ("ROLLS", "1") in node.program.defines


@both_forms
@every_direction
@pytest.mark.parametrize(
    ("layout", "groups", "sizes", "taps"),
    [("NHWC", 12, (14, 19), (13, 19)), ("NCHW", 1, (3000,), (301,))],
)
def test_large_filters(backend, direction, layout, groups, sizes, taps):
    options = {"groups": groups, "padding": "same", "layout": layout}
    problem = make_problem(direction, 1, groups, groups, sizes, taps, **options)
    checked(problem, target_for(backend))


@every_direction
@pytest.mark.parametrize(
    ("index", "batch", "groups", "sizes"),
    [
        (PACKETS, 1, 31, (3, 12)),
        (IMAGES, 31, 1, (3, 12)),
        (0, 1, 1, (32, 3, 3)),
        (1, 1, 2, (61, 12)),
        (2, 1, 1, (761,)),
    ],
)
def test_lanes_lie_along_any_index_in_boxes_of_any_size(direction, index, batch, groups, sizes):
    taps, target = (3,) * len(sizes), target_for("cpu", local_bytes=32768)
    for layout in LAYOUTS:
        options = {"groups": groups, "padding": 1, "layout": layout}
        problem = make_problem(direction, batch, 8 * groups, 16 * groups, sizes, taps, **options)
        job = checked(problem, target).arguments[-1]
        assert job["source"]["lane_index"] == index or target.device.vector_width != 8


@every_direction
def test_few_channels_with_any_stride_and_dilation_in_several_passes(direction):
    target = target_for("cpu", local_bytes=32768, vector_width=8, compute_units=2)
    rng, passes = np.random.default_rng(1), 0
    for c, k in [(3, 12), (24, 3), (12, 24)] * 3:
        sizes = {"rank": 2, "groups": 1, "c": c, "k": k, "sizes": (29, 47)}
        node = checked(random_problem(rng, direction, **sizes, transposed=False), target)
        passes = max(passes, node.arguments[-1]["passes"])
    assert passes > 1


def test_a_stride_too_large_for_local_memory_takes_the_tiled_kernel():
    for direction in ("forward", "backward_data"):
        node = checked(square(direction, 3, (9000,), 2, stride=2000), target_for("cpu"))
        assert node.kernel == "depthwise"


@both_layouts
def test_wide_offsets(layout):
    target = replace(target_for("portable"), offset_limit=1000)
    problem = make_problem("backward_data", 1, 8, 8, (15, 20), (3, 3), groups=8, layout=layout)
    assert ("WIDE", "1") in checked(problem, target).program.defines


@both_forms
@both_layouts
@pytest.mark.parametrize(("taps", "stride", "transposed"), [(2, 3, True), (3, 1, False)])
def test_bias_addend_and_relu(backend, layout, taps, stride, transposed):
    rng, target = np.random.default_rng(2), target_for(backend)
    options = {"stride": stride, "transposed": transposed, "layout": layout}
    problem = square("forward", 20, (6, 14), taps, **options)
    operands = integer_operands(problem, rng)
    addend = rng.integers(-9, 10, problem.output_shape).astype(problem.dtype)
    got = run_with_residual(problem, direct(problem, target), target, operands, addend)
    want = np.maximum(reference(problem, *operands.values()) + addend, 0)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("backend", "layout", "groups", "channels"),
    [
        ("cpu", "NHWC", 20, 20),
        ("cpu", "NCHW", 1, 3),
        ("portable", "NHWC", 20, 20),
        pytest.param("cpu", "NCHW", 20, 20, marks=long),
        pytest.param("cpu", "NHWC", 10, 20, marks=long),
        pytest.param("portable", "NCHW", 20, 20, marks=long),
    ],
)
def test_a_chain_reads_broadcast_operands(backend, layout, groups, channels):
    options = {"groups": groups, "padding": 1, "bias": True, "layout": layout}
    problem = make_problem("forward", 2, channels, 20, (21, 10), (3, 3), **options)
    target = target_for(backend)
    assert_gated(problem, direct(problem, target), target, np.random.default_rng(3))


@both_forms
@pytest.mark.parametrize(
    ("problem", "limit"),
    [
        (square("backward_weights", 9, (300, 300), 3, layout="NHWC"), None),
        (square("backward_weights", 9, (300, 300), 3, layout="NHWC"), 0),
        (square("backward_weights", 17, (90, 130), 3, layout="NHWC"), None),
        (make_problem("forward", 1, 12, 12, (40, 40), (31, 31), groups=12, layout="NHWC"), None),
        (make_problem("forward", 1, 1, 1, (20064,), (20001,)), None),
    ],
)
def test_long_sums_of_like_terms_stay_within_the_limit(backend, problem, limit):
    choice = direct(problem, target_for(backend), limit)
    assert limit is None or choice.workspace_bytes == 0
    (first, ones), (second, others) = ((n, np.ones(*kind)) for n, kind in problem.operands.items())
    counts = reference(problem, ones, others)
    for value in np.float32([0.1, 0.3, 1 / 3, 0.7, 1.1]):
        got = run(problem, choice.tasks, {first: ones * value, second: others})
        assert deviation(got, counts * float(value)).within(error_limit(problem.dtype))


@both_forms
@both_layouts
@pytest.mark.parametrize("direction", ["forward", "backward_data"])
def test_a_nan_reaches_only_the_windows_that_hold_it(backend, layout, direction):
    problem = replace(square(direction, 20, (6, 14), 3, layout=layout), bias=False)
    operands = integer_operands(problem, np.random.default_rng(4))
    image = next(iter(operands.values()))
    marked = np.zeros_like(image)
    for cell in [(0, 0, 0, 0), (1, 3, 0, -1)]:
        marked[cell], image[cell] = 1, np.nan
    reached = reference(problem, marked, np.ones_like(operands["w"])) != 0
    got = run(problem, direct(problem, target_for(backend)).tasks, operands)
    np.testing.assert_array_equal(np.isnan(got), reached)


@long
@both_forms
@both_layouts
@every_direction
def test_every_tuning_variant(backend, layout, direction):
    problem = square(direction, 24, (20, 24), 5, stride=(2, 2), padding=2, layout=layout)
    request = make_request(problem, target_for(backend), (), None)
    operands = integer_operands(problem, np.random.default_rng(5))
    for choice in tuning_choices(request, solver_named("depthwise")):
        assert_right(problem, choice, operands)


@long
@pytest.mark.parametrize(
    ("backend", "width"), [("portable", 8), ("cpu", 4), ("cpu", 8), ("cpu", 16)]
)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "int8"])
def test_random_problems(backend, width, dtype):
    rng, target = np.random.default_rng(6), target_for(backend, vector_width=width)
    for _ in range(12):
        groups, rank = int(rng.choice([1, 3, 8, 19, 40])), int(rng.choice([1, 2, 2, 3]))
        c, k = rng.choice([1, 1, 1, 2, 5] if backend == "cpu" else [1]), rng.choice([1, 1, 2, 3])
        fixed = {"groups": groups, "c": int(groups * c), "k": int(groups * k), "rank": rank}
        if rng.random() < 0.6:
            taps = int(rng.choice([2, 3, 4, 5, 7, 11][: 6 if rank < 3 else 2]))
            fixed |= {"taps": (taps,) * rank, "stride": int(rng.integers(1, 3))}
        direction = "forward" if dtype == "int8" else None
        problem = random_problem(rng, direction, dtype, **fixed, transposed=False)
        checked(problem, target, rng.choice([None, 0]))


@pytest.mark.parametrize("device", [AVX2_CPU, H100], ids=lambda device: device.name)
@both_layouts
@every_direction
def test_it_is_chosen_for_mobile_layers_and_sizes_need_few_programs(device, layout, direction):
    programs = set()
    for n, size in zip(range(8, 58), range(14, 64), strict=True):
        options = {"groups": 144, "padding": 1, "layout": layout}
        problem = make_problem(direction, n, 144, 144, (size, size), (3, 3), "float16", **options)
        choice = choose(problem, Target(device))
        assert choice.solver.name == "depthwise"
        programs.add(first_node(choice).program)
    # Up to four tiles; or three widths of an access, split or not.
    assert len(programs) <= (6 if (layout, direction) == ("NCHW", "backward_weights") else 4)


@both_layouts
@pytest.mark.parametrize(
    ("direction", "c", "k", "size", "taps", "groups", "solver"),
    [
        ("backward_data", 3, 32, 224, 3, 1, "direct"),
        ("forward", 64, 3, 256, 3, 1, "direct"),
        ("backward_weights", 128, 128, 56, 3, 32, "direct"),
        ("backward_data", 1, 1, 512, 31, 1, "depthwise"),
    ],
)
def test_a_cpu_takes_narrow_layers_directly(layout, direction, c, k, size, taps, groups, solver):
    options = {"groups": groups, "padding": "same", "layout": layout}
    problem = make_problem(direction, 2, c, k, (size, size), (taps, taps), **options)
    assert choose(problem, Target(AVX2_CPU)).solver.name == solver
