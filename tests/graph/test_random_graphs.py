import os
from dataclasses import replace

import pytest

import graphconv
from graphconv.api.planning import graph_plan
from graphconv.graph.lowering.lower import ALL_PASSES, NO_PASSES, lower
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.schedule import make_schedule
from tests.graph import simulation
from tests.graph.random_graphs import RandomGraph
from tests.support.devices import AMD_GPU, AVX2_CPU, AVX512_CPU, H100
from tests.support.markers import long

SIMULATED = 3000 if os.environ.get("GRAPHCONV_LONG_TESTS") == "1" else 60
PASSES = ["simplify", "fuse", "layouts", "constants", "reorder"]


def seeds(default, total):
    """Each graph takes a dozen compiles."""
    return [*range(default), *(pytest.param(seed, marks=long) for seed in range(default, total))]


def least_limit(attempt):
    try:
        attempt(0)
    except graphconv.WorkspaceError as error:
        return error.required_bytes
    return 0


def check_simulated(seed):
    case, target = RandomGraph(seed, steps=30), Target([AVX2_CPU, AMD_GPU][seed % 2])
    flow, name = case.graph._flow(), PASSES[seed % len(PASSES)]
    alone, without = replace(NO_PASSES, **{name: True}), replace(ALL_PASSES, **{name: False})
    for passes in (ALL_PASSES, [NO_PASSES, alone, without][seed % 3]):
        case.check(simulation.run(lower(flow, target, passes=passes), case.inputs))
    limit = least_limit(lambda limit: lower(flow, target, workspace_limit=limit))
    case.check(simulation.run(lower(flow, target, workspace_limit=limit), case.inputs, limit))


@pytest.mark.parametrize("first", range(0, SIMULATED, 20))
def test_passes_strides_and_memory_keep_every_value(monkeypatch, first):
    simulation.simulate_kernels(monkeypatch)
    for seed in range(first, first + 20):
        check_simulated(seed)


@pytest.fixture(scope="module")
def one_queue():
    opened = graphconv.Runtime(queues=1)
    yield opened
    opened.close()


@pytest.mark.parametrize("seed", seeds(1, 30))
async def test_the_kernels_agree_with_the_passes_on_or_off(runtime, seed):
    case, state = RandomGraph(seed, steps=14), await runtime._ready()
    for passes in (ALL_PASSES, NO_PASSES):
        case.check(await graph_plan(state, case.graph._flow(), {"passes": passes})(**case.inputs))


@pytest.mark.parametrize("seed", seeds(1, 30))
async def test_queues_and_limits_keep_every_value(runtime, one_queue, shared_workspace, seed):
    case = RandomGraph(seed, steps=14)
    free = await graphconv.plan(case.graph, runtime=runtime)
    case.check(await free(**case.inputs))
    case.check(await (await graphconv.plan(case.graph, runtime=one_queue))(**case.inputs))
    least = least_limit(
        lambda limit: graphconv.sync.plan(case.graph, runtime=runtime, workspace_limit=limit)
    )
    assert least <= free.workspace_bytes
    for limit in (least, (least + free.workspace_bytes) // 2):
        plan = await graphconv.plan(case.graph, runtime=runtime, workspace_limit=limit)
        assert plan.workspace_bytes <= limit
        case.check(await plan(**case.inputs))


@long
@pytest.mark.parametrize("seed", range(100, 115))
def test_the_gpus_kernels_agree(seed):
    backend = ["portable", "mma", "wgmma", "wgmma_patch", "wgmma_f32"][seed % 5]
    dtype = {"portable": None, "wgmma_f32": "float32"}.get(backend, "float16")
    case = RandomGraph(seed, steps=14, dtype=dtype)
    with graphconv.Runtime(backend=backend):
        case.check(graphconv.sync.plan(case.graph)(**case.inputs))


@pytest.mark.parametrize("device", [H100, AMD_GPU, AVX512_CPU], ids=lambda device: device.name)
def test_the_required_bytes_work_on_other_devices(device):
    limits, target = [], Target(device)
    for seed in range(200, 204):
        flow = RandomGraph(seed).graph._flow()
        limit = least_limit(lambda limit, flow=flow: lower(flow, target, workspace_limit=limit))
        tasks = lower(flow, target, workspace_limit=limit).tasks
        options = {"alignment": device.alignment, "queues": 4, "workspace_limit": limit}
        assert make_schedule(tasks, **options).workspace_bytes <= limit
        limits.append(limit)
    assert any(limits)
