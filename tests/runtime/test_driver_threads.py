"""PoCL's threads get a core each, unless the user has a say in where they run."""

import json
import os
import subprocess
import sys

import pytest

_SCRIPT = """
import json, os, sys
os.sched_setaffinity(0, json.loads(sys.argv[1]))
import graphconv
pocl = [device.platform.name[:8] for device in graphconv.devices()] == ["Portable"]
masks = [sorted(os.sched_getaffinity(int(task))) for task in os.listdir("/proc/self/task")]
policies = [os.sched_getscheduler(int(task)) for task in os.listdir("/proc/self/task")]
assert set(policies) == {os.SCHED_OTHER}
print(json.dumps([pocl, masks, os.environ.get("POCL_AFFINITY")]))
"""
_CORES = list(range(os.cpu_count()))

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="PoCL pins only on Linux")


def start_driver(cores, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("POCL_")}
    command = [sys.executable, "-c", _SCRIPT, json.dumps(cores)]
    return json.loads(subprocess.check_output(command, env=inherited | settings, timeout=60))


def test_each_core_gets_one_thread_and_children_inherit_nothing():
    pocl, masks, setting = start_driver(_CORES)
    if not pocl:
        pytest.skip("with several drivers, the loader starts PoCL before it can be told apart")
    pins = masks[0] == _CORES
    pinned = sorted(mask for mask in masks if mask != masks[0])
    assert pinned == ([[core] for core in _CORES] if pins and len(_CORES) > 1 else [])
    assert setting is None


def test_no_thread_leaves_the_cores_that_the_process_was_given():
    core = max(os.sched_getaffinity(0))
    _, masks, _ = start_driver([core])
    assert all(mask == [core] for mask in masks)


@pytest.mark.parametrize("settings", [{"POCL_AFFINITY": "0"}, {"POCL_MAX_PTHREAD_COUNT": "1"}])
def test_the_users_settings_turn_pinning_off(settings):
    _, masks, setting = start_driver(_CORES, **settings)
    assert all(mask == masks[0] for mask in masks)
    assert setting == settings.get("POCL_AFFINITY")
