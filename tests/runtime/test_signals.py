"""Signal handlers that raise."""

import asyncio
import signal
from unittest import mock

import anyio
import pytest

import graphconv
from graphconv.scheduler import interrupts
from graphconv.scheduler.interrupts import uninterrupted
from tests.support.runtimes import case, run_script


@pytest.fixture
def install():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
@pytest.mark.parametrize("awaited", [False, True])
def test_a_handler_that_raises_after_any_step_of_a_run_leaks_nothing(name, awaited):
    finished = run_script(f"""
        import asyncio, signal
        from graphconv.scheduler import lanes
        from graphconv.scheduler.run import pool, run
        from graphconv.scheduler.threads import workers
        c, runtime = case(), open_runtime()
        options = dict(padding=1, runtime=runtime)
        graphconv.sync.forward(c.x, c.w, **options)
        signal.signal(signal.{name}, lambda *_: sys.exit())
        run.POLL_S = 0
        steps = [(pool.Pool, "_take"), (pool.Pool, "request"), (lanes.Lanes, "enter")]
        for owner, method in [*steps, (run.Run, "_poll"), (workers.Workers, "_hand_over")]:
            def signalled(*arguments, original=getattr(owner, method)):
                result = original(*arguments)
                signal.raise_signal(signal.{name})
                return result
            with mock.patch.object(owner, method, signalled):
                try:
                    if {awaited}:
                        asyncio.run(graphconv.forward(c.x, c.w, **options))
                    else:
                        graphconv.sync.forward(c.x, c.w, **options)
                except SystemExit:
                    print("exit")
            anyio.run(drained, runtime)
        runtime.close()
    """)
    assert (finished.returncode, finished.stdout) == (0, "exit\n" * 5), finished.stderr


def test_every_deferred_handler_runs_after_the_step(install):
    order = []

    def handle(number, _):
        order.append(number)
        raise SystemExit

    def step():
        for number in (signal.SIGTERM, signal.SIGINT):
            uninterrupted(lambda number=number: signal.raise_signal(number))
        order.append("step")

    install(signal.SIGTERM, handle)
    install(signal.SIGINT, handle)
    with pytest.raises(SystemExit):
        uninterrupted(step)
    assert order == ["step", signal.SIGTERM, signal.SIGINT]
    with pytest.raises(SystemExit):
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("own", [(), (signal.SIGTERM, signal.SIGINT)])
def test_a_warm_awaited_call_changes_no_handler(install, runtime, own):
    c = case()

    async def main():
        await graphconv.forward(c.x, c.w, padding=1, runtime=runtime)
        with mock.patch.object(interrupts._signals, "signal") as change:
            await graphconv.forward(c.x, c.w, padding=1, runtime=runtime)
        assert not change.called

    install(signal.SIGINT, signal.default_int_handler)
    for number in own:
        install(number, lambda *_: None)
    asyncio.run(main())


def test_event_loops_can_restore_the_default_for_ctrl_c(install, loop_name):
    async def main():
        uninterrupted(int)

    install(signal.SIGINT, signal.default_int_handler)
    anyio.run(main, backend=loop_name)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_under_asyncio_waits_for_the_step(install):
    done = []

    async def main():
        signal.raise_signal(signal.SIGINT)
        uninterrupted(lambda: (signal.raise_signal(signal.SIGINT), done.append(True)))

    install(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        asyncio.run(main())
    assert done
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
