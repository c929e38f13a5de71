"""The shapes of the solvers' graphs. Nothing here runs."""

import itertools
from collections import Counter, defaultdict

import networkx as nx
import pytest

from graphconv.kernels.common.target import Target
from graphconv.kernels.common.window import Window
from graphconv.problem.problem import DIRECTIONS
from graphconv.scheduler.plan.schedule import make_schedule
from graphconv.scheduler.plan.tasks import Role
from graphconv.selection.choose import choose
from graphconv.solvers.phases import axis_tiles
from tests.support.convolutions import make_problem
from tests.support.devices import A100, AMD_GPU, AVX2_CPU, H100

CPU = Target(AVX2_CPU)
every_device = pytest.mark.parametrize(
    "target", [CPU, *map(Target, (H100, A100, AMD_GPU))], ids=lambda target: target.device.name
)


def schedule_of(problem, target, solver, limit=None):
    tasks = choose(problem, target, solver=solver, workspace_limit=limit).tasks
    alignment = target.device.alignment
    return make_schedule(tasks, alignment=alignment, queues=4, workspace_limit=limit)


def of_kind(graph, kind):
    return [name for name, found in graph.nodes(data="kind") if found == kind]


def kinds(problem, target, solver):
    return [node.kind for node in choose(problem, target, solver=solver).tasks.nodes.values()]


def independent(graph, names):
    return not any(nx.has_path(graph, a, b) for a, b in itertools.permutations(names, 2))


def test_tiles_pair_each_cell_with_exactly_its_taps():
    for size, taps, stride, dilation, padding in itertools.product(
        (1, 4, 11), (1, 3, 4, 7), (1, 2, 3, 4, 6), (1, 2, 3), (0, 1, 5)
    ):
        want = {
            (cell, tap, (cell + padding - tap * dilation) // stride)
            for cell, tap in itertools.product(range(size), range(taps))
            if (cell + padding - tap * dilation) % stride == 0
        }
        period = next(t for t in itertools.count(1) if t * dilation % stride == 0)
        got = [
            (
                tile.first_cell + j * stride,
                tile.first_tap + m * period,
                tile.origin + j - m * period * dilation // stride,
            )
            for tile in axis_tiles(Window(size, 1, taps, stride, dilation, padding))
            for j, m in itertools.product(range(tile.cells), range(tile.taps))
        ]
        assert sorted(got) == sorted(want)


@every_device
def test_a_3x3_stride_2_has_four_independent_tiles(target):
    problem = make_problem("backward_data", 16, 64, 64, (56, 56), (3, 3), stride=2, padding=1)
    graph = schedule_of(problem, target, "implicit_gemm_tilda").graph
    assert len(of_kind(graph, "gemm")) == 4
    assert independent(graph, of_kind(graph, "gemm"))
    assert not of_kind(graph, "set_zero")


def test_cells_of_no_tile_are_zeroed_or_ride_along():
    problem = make_problem("backward_data", 2, 16, 16, (14, 14), (1, 1), stride=2)
    assert kinds(problem, CPU, "implicit_gemm_tilda") == ["set_zero", "gemm"]
    ((gemm, _),) = choose(problem, Target(H100), solver="implicit_gemm").gemms
    assert [any(phase.taps) for phase in gemm.phases] == [True, False, False, False]


@every_device
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_nhwc_transposes_its_inputs_side_by_side_within_one_workspace(target, direction):
    problem = make_problem(direction, 8, 32, 48, (14, 14), (3, 3), padding=1)
    schedule = schedule_of(problem, target, "implicit_gemm_nhwc")
    *inputs, back = of_kind(schedule.graph, "transpose")
    assert inputs == [f"transpose_{name}" for name in problem.operands]
    assert independent(schedule.graph, inputs)
    assert all(nx.has_path(schedule.graph, name, back) for name in inputs)
    temporaries = {n for n, t in schedule.tasks.tensors.items() if t.role is Role.TEMPORARY}
    assert schedule.buffers.keys() == temporaries
    assert max(b.offset + b.size for b in schedule.buffers.values()) <= schedule.workspace_bytes


@pytest.mark.parametrize(
    ("c", "k", "sizes", "taps", "layout", "transposed"),
    [
        (1, 8, (9, 9), (3, 3), "NCHW", ["y"]),
        (8, 1, (9, 9), (1, 1), "NCHW", ["x"]),
        (8, 8, (3, 3), (3, 3), "NCHW", ["x", "w"]),
        (8, 8, (9, 9), (3, 3), "NHWC", []),
        (8, 8, (9, 9), (3, 3), ("NHWC", "NCHW", "NHWC"), ["w"]),
    ],
)
def test_a_transpose_that_would_move_nothing_is_left_out(c, k, sizes, taps, layout, transposed):
    problem = make_problem("forward", 2, c, k, sizes, taps, layout=layout)
    graph = schedule_of(problem, CPU, "implicit_gemm_nhwc").graph
    assert of_kind(graph, "transpose") == [f"transpose_{name}" for name in transposed]


def test_nhwc_copies_only_the_cells_that_a_strided_1x1_reads():
    problem = make_problem("forward", 2, 8, 8, (9, 10), (1, 1), stride=2)
    tensors = choose(problem, CPU, solver="implicit_gemm_nhwc").tasks.tensors
    assert tensors["x_nhwc"].shape == (2, 5, 5, 8)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_1x1_becomes_one_flat_axis(direction):
    for layout, batch, positions in (("NHWC", 1, 8 * 5 * 6 * 7), ("NCHW", 8, 5 * 6 * 7)):
        problem = make_problem(direction, 8, 16, 24, (5, 6, 7), (1, 1, 1), layout=layout)
        ((gemm, _),) = choose(problem, CPU, solver="implicit_gemm").gemms
        assert (gemm.batch, gemm.positions, gemm.padded) == (batch, (positions,), False)


@every_device
def test_the_graphs_of_the_1x1_solvers(target):
    def problem(direction, stride):
        return make_problem(direction, 4, 64, 128, (16, 16), (1, 1), stride=stride)

    assert kinds(problem("backward_data", 1), target, "gemm_1x1") == ["gemm"]
    assert kinds(problem("backward_weights", 1), target, "wrw_1x1")[0] == "gemm"
    assert kinds(problem("backward_weights", 2), target, "wrw_1x1")[:2] == ["subsample", "gemm"]
    schedule = schedule_of(problem("backward_data", 2), target, "gemm_1x1_strided")
    assert list(schedule.graph) == ["set_zero", "transpose_dy", "gemm", "transpose_dx"]
    assert independent(schedule.graph, ["set_zero", "transpose_dy"])
    assert schedule.workspace_bytes == 4 * 8 * 8 * (64 + 128) * 4


@every_device
def test_col2im_overlaps_more_slices_as_the_limit_grows(target):
    problem = make_problem("backward_data", 8, 16, 16, (16, 16), (3, 3), padding=1)
    image_bytes, overlaps = 16 * 9 * 16 * 16 * 4, []
    for images in range(1, 9):
        schedule = schedule_of(problem, target, "gemm_col2im", images * image_bytes)
        products = nx.transitive_closure_dag(schedule.graph).subgraph(
            of_kind(schedule.graph, "gemm")
        )
        overlaps.append(max(map(len, nx.antichains(products))))
    assert overlaps == [1, 1, 1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("target", [CPU, Target(H100)], ids=["cpu", "hopper"])
@pytest.mark.parametrize(("dtype", "layout"), [("float32", "NCHW"), ("float16", "NHWC")])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_new_sizes_need_few_new_programs(target, dtype, layout, direction):
    def programs_per_kernel(shapes):
        programs = defaultdict(set)
        for n, size in shapes:
            options = {"dtype": dtype, "layout": layout, "padding": 1}
            problem = make_problem(direction, n, 128, 128, (size, size), (3, 3), **options)
            for node in choose(problem, target).tasks.nodes.values():
                programs[node.kernel].add(node.program)
        return Counter({kernel: len(found) for kernel, found in programs.items()})

    batches = programs_per_kernel((n, 28) for n in range(1, 65))
    assert max(batches.values()) <= 3, batches
    sizes = programs_per_kernel((8, size) for size in range(15, 65))
    assert max(sizes.values()) <= 10, sizes


@pytest.mark.parametrize("device", [AVX2_CPU, H100], ids=["cpu", "gpu"])
@pytest.mark.parametrize(("cells", "taps"), [(110000, 100000), (33000, 30000)])
def test_a_long_filter_takes_workspace_in_proportion_to_its_operands(device, cells, taps):
    problem = make_problem("backward_data", 1, 1, 1, (cells,), (taps,))
    assert choose(problem, Target(device)).workspace_bytes <= 64 << 20
