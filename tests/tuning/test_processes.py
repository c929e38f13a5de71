"""Processes that share one cache folder."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import graphconv
from graphconv.tuning.records import RECORD_STORE, list_records
from tests.support.runtimes import PATIENCE_S, case, run_script

REPEAT = """
    import json
    from graphconv.tuning.trial import Trial

    example = case(batch=3, size=9)
    counted = mock.patch.object(Trial, "measure", autospec=True, side_effect=Trial.measure)
    with graphconv.Runtime() as runtime, counted as measure:
        found = graphconv.sync.find(example.problem)
        built = runtime.stats().programs_built
        plan = graphconv.sync.plan(example.problem)
        assert (plan(example.x, example.w) == example.y).all()
        assert plan.solver == found[0].solver
    print(json.dumps([repr(found), measure.call_count, built]))
"""

TUNER = """
import os, signal, sys, pathlib
import graphconv
from graphconv.tuning import search
from tests.support.runtimes import case

search.QUICK_CONFIGS = 2
fatal_write, writes, write = int(sys.argv[1]), [], pathlib.Path.write_bytes

def write_or_die(path, content):
    writes.append(path)
    if len(writes) == fatal_write:
        write(path, content[: len(content) // 2])
        os.kill(os.getpid(), signal.SIGKILL)
    return write(path, content)

graphconv.sync.plan(case(batch=3, size=9).problem)
pathlib.Path.write_bytes = write_or_die
print("ready", flush=True)
sys.stdin.readline()
# The second problem is this process's own, so it has work however quick the others are.
for limit in (None, 2**20 + os.getpid()):
    graphconv.sync.find(case(batch=3, size=9).problem, tune=True, workspace_limit=limit)
"""


def test_a_second_process_measures_and_compiles_nothing():
    runs = [run_script(REPEAT) for _ in range(2)]
    assert [run.stderr for run in runs] == ["", ""]
    (found, measured, _), second = (json.loads(run.stdout) for run in runs)
    assert measured > 0
    assert second == [found, 0, 0]


def test_eight_processes_share_a_folder_and_some_are_killed_while_writing(caplog):
    fatal_writes = [0, 1, 0, 2, 0, 3, 0, 4]
    example = case(batch=3, size=9)
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with graphconv.Runtime(), ExitStack() as stack:
        graphconv.sync.find(example.problem, workspace_limit=2**19)  # compiles once, for all
        tuners = []
        for fatal in fatal_writes:
            command = [sys.executable, "-c", TUNER, str(fatal)]
            tuner = subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)
            tuners.append(stack.enter_context(tuner))
            stack.callback(tuner.kill)
        assert [tuner.stdout.readline() for tuner in tuners] == ["ready\n"] * 8
        for tuner in tuners:
            print(file=tuner.stdin, flush=True)
        for tuner, fatal in zip(tuners, fatal_writes, strict=True):
            assert tuner.communicate(timeout=PATIENCE_S)[1] == ""
            assert tuner.returncode == (-9 if fatal else 0)

        assert list(RECORD_STORE.folder.parent.rglob("*.partial"))
        assert (
            len(list_records())
            == len({record.key.workspace_limit for record in list_records()})
            > 1
        )
        assert graphconv.solutions(example.problem)[0].measured
        found = graphconv.sync.find(example.problem)
        assert all(solution.measured for solution in found)
        y = graphconv.sync.forward(example.x, example.w, padding=1)
        np.testing.assert_array_equal(y, example.y)
    assert not caplog.records
