"""Importing graphconv is cheap, and leaves the process free to fork."""

import subprocess
import sys
import textwrap


def test_import_opens_no_device_starts_no_thread_and_loads_nothing_slow():
    script = """
        import sys, threading
        import pyopencl

        def refuse(*_):
            sys.exit("the import asked for OpenCL's platforms")

        pyopencl.get_platforms = pyopencl._cl.get_platforms = refuse
        import graphconv, graphconv.sync

        later = ("graph.lowering", "kernels.gemm.wgmma", "scheduler.dumps", "solvers.registry")
        slow = {"networkx", "rich", "torch", "trio", *(f"graphconv.{name}" for name in later)}
        print(threading.active_count(), sorted(slow & {*sys.modules}))
        graphconv.devices()
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.stdout == "1 []\n"
    assert "asked for OpenCL's platforms" in run.stderr, "or the trap could never have sprung"
