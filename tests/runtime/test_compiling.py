"""A plan is compiled when it returns, and a compile holds up nothing that does not need it."""

import asyncio

import pytest
from numpy.testing import assert_array_equal

import graphconv
from graphconv.scheduler.device import programs
from tests.support.runtimes import PATIENCE_S, case, holding, open_runtime, run_script, until


def test_pocl_generates_no_code_at_a_first_call_and_starts_no_child_the_second_time(tmp_path):
    with open_runtime() as runtime:
        if not runtime._state.engine.driver.compiles_at_launch:
            pytest.skip("this driver generates its code when it builds")
    script = f"""
        import os
        os.environ["POCL_CACHE_DIR"] = {str(tmp_path)!r}
        c, code = case(), lambda: sorted(Path({str(tmp_path)!r}).rglob("*.so"))
        with mock.patch.object(subprocess, "run", wraps=subprocess.run) as children:
            plan = graphconv.sync.plan(c.problem)
        planned = code()
        print((plan(c.x, c.w) == c.y).all(), code() == planned != [], children.called)
    """
    first, second = run_script(script), run_script(script)
    assert (first.stdout, first.stderr) == ("True True True\n", "")
    assert (second.stdout, second.stderr) == ("True True False\n", "")


@pytest.mark.usefixtures("no_stored_binaries")
async def test_plans_that_wait_for_a_compile_hold_up_no_call_or_plan_that_needs_none():
    warm, unplanned = case(), case(batch=3)
    async with open_runtime() as runtime:
        await graphconv.forward(warm.x, warm.w, padding=1)
        with holding(programs, "compile_program") as hold:
            problems = [
                graphconv.Problem("forward", (n, 4, 8, 8), warm.w.shape, "int8")
                for n in range(1, 9)
            ]
            cold = asyncio.gather(*map(graphconv.plan, problems))
            await until(lambda: hold.reached.is_set() and runtime._state.planner.pending == 8)
            for c in (warm, unplanned):
                y = await asyncio.wait_for(graphconv.forward(c.x, c.w, padding=1), PATIENCE_S)
                assert_array_equal(y, c.y)
            assert not cold.done()
        await cold
