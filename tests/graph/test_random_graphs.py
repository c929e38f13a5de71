from dataclasses import replace

import pytest

import graphconv
from graphconv.api.graph_plans import graph_recipe
from graphconv.api.planning import build_plan
from graphconv.graph.lowering import ALL_PASSES, NO_PASSES, lower
from graphconv.kernels.common.target import Target
from graphconv.scheduler.plan.schedule import make_schedule
from tests.graph.random_graphs import RandomGraph
from tests.support.devices import AMD_GPU, AVX512_CPU, H100

SEEDS = range(16)


@pytest.fixture(scope="module")
def one_queue():
    opened = graphconv.Runtime(queues=1)
    yield opened
    opened.close()


async def assert_exact(case, plan):
    results = await plan(**case.inputs)
    assert list(results) == list(case.expected)
    for name, expected in case.expected.items():
        assert results[name].shape == expected.shape
        assert results[name].tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("seed", SEEDS)
async def test_passes_keep_every_bit(runtime, seed):
    case, state = RandomGraph(seed), await runtime._ready()
    name = list(vars(ALL_PASSES))[seed % 5]
    alone, without = replace(NO_PASSES, **{name: True}), replace(ALL_PASSES, **{name: False})
    sizes = []
    for passes in (ALL_PASSES, NO_PASSES, alone, without):
        recipe = await graph_recipe(state, case.graph._draft.snapshot(), {"passes": passes})
        await assert_exact(case, build_plan(state, lambda _, recipe=recipe: recipe))
        sizes.append(len(recipe.tasks.nodes))
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize("seed", SEEDS)
async def test_queues_and_limits_keep_every_bit(runtime, one_queue, shared_workspace, seed):
    case = RandomGraph(100 + seed)
    free = await graphconv.plan(case.graph, runtime=runtime)
    await assert_exact(case, free)
    await assert_exact(case, await graphconv.plan(case.graph, runtime=one_queue))
    try:
        await graphconv.plan(case.graph, runtime=runtime, workspace_limit=0)
        least = 0
    except graphconv.WorkspaceError as error:
        least = error.required_bytes
    assert least <= free.workspace_bytes
    for limit in (least, (least + free.workspace_bytes) // 2, free.workspace_bytes):
        plan = await graphconv.plan(case.graph, runtime=runtime, workspace_limit=limit)
        assert plan.workspace_bytes <= limit
        await assert_exact(case, plan)


@pytest.mark.parametrize("device", [H100, AMD_GPU, AVX512_CPU], ids=lambda device: device.name)
def test_the_required_bytes_work_on_other_devices(device):
    refused = 0
    for seed in range(4):
        flow, target = RandomGraph(200 + seed).graph._draft.snapshot(), Target(device)
        try:
            lower(flow, target, workspace_limit=0)
        except graphconv.WorkspaceError as error:
            refused, limit = refused + 1, error.required_bytes
            tasks = lower(flow, target, workspace_limit=limit).tasks
            options = {"alignment": device.alignment, "queues": 4, "workspace_limit": limit}
            assert make_schedule(tasks, **options).workspace_bytes <= limit
    assert refused
