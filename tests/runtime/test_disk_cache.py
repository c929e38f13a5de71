import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyopencl as cl
import pytest

from graphconv.scheduler.device.disk_cache import DiskCache, Entry
from graphconv.scheduler.device.driver import driver_of
from graphconv.scheduler.device.programs import KERNEL_STORE, Programs
from tests.support.runtimes import ARITHMETIC, open_runtime, run_script

STORE = DiskCache("test", 1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHCONV_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_entries_are_stored_listed_and_cleared():
    assert (STORE.get("a"), list(STORE.entries()), STORE.clear()) == (None, [], 0)
    for key, value in [("a", b"old"), ("a", b"new"), ("../é\n", b"")]:
        assert STORE.put(key, value)
    assert set(STORE.entries()) == {Entry("a", b"new"), Entry("../é\n", b"")}
    assert (STORE.get("a"), DiskCache("test", 2).get("a")) == (b"new", None)
    (STORE.folder / f"{'0' * 32}.partial").write_text("left by a killed writer")
    (STORE.folder / "notes.txt").write_text("not ours")
    assert STORE.clear() == 2
    assert [path.name for path in STORE.folder.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped", "foreign", "misplaced"])
def test_a_damaged_entry_is_ignored_with_one_warning(caplog, damage):
    STORE.put("other", b"value")
    (other,) = STORE.folder.iterdir()
    STORE.put("key", b"value")
    (path,) = set(STORE.folder.iterdir()) - {other}
    content = path.read_bytes()
    damaged = {
        "empty": b"",
        "cut": content[:-1],
        "flipped": content[:-1] + b"f",
        "foreign": random.Random(0).randbytes(200),
        "misplaced": other.read_bytes(),
    }
    path.write_bytes(damaged[damage])
    assert (STORE.get("key"), STORE.get("key")) == (None, None)
    assert [entry.key for entry in STORE.entries()] == ["other"]
    assert [record.levelname for record in caplog.records] == ["WARNING"]
    assert STORE.put("key", b"again")
    assert STORE.get("key") == b"again"


def test_a_folder_that_cannot_be_written_only_loses_the_entry(folder):
    folder.write_text("a file is in the way")
    assert not STORE.put("key", b"value")
    assert (STORE.get("key"), list(STORE.entries()), STORE.clear()) == (None, [], 0)


def test_readers_see_only_whole_entries_while_others_write(caplog):
    values = [bytes([index]) * 100_000 for index in range(4)]

    def churn(value):
        return {STORE.put("key", value) and STORE.get("key") for _ in range(30)}

    with ThreadPoolExecutor(4) as threads:
        assert set().union(*threads.map(churn, values)) <= set(values)
    assert not caplog.records


def test_a_stored_binary_saves_the_build_and_a_refused_one_is_replaced(caplog):
    with open_runtime() as runtime:
        if runtime._state.engine.info.driver.startswith("rusticl 22."):
            pytest.skip("this driver aborts on a binary that is not its own")
        driver = replace(driver_of(runtime.device), stores_binaries=True)

        def builds(program=ARITHMETIC):
            programs = Programs(runtime.context, runtime.device, driver)
            assert cl.Kernel(programs.get(program).result(), "step_by").num_args == 4
            return programs.built

        assert [builds(), builds()] == [1, 0]
        (entry,) = KERNEL_STORE.entries()
        KERNEL_STORE.put(entry.key, b"not a binary of this driver")
        assert [builds(), builds()] == [1, 0]
        described = replace(ARITHMETIC, options=("-cl-kernel-arg-info",))
        assert [builds(described), builds(described)] == [1, 1]
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_convolution_runs_when_no_cache_folder_can_be_made(folder):
    folder.write_text("a file is in the way")
    finished = run_script(f"""
        import os
        os.environ.setdefault("POCL_CACHE_DIR", os.path.expanduser("~/.cache/pocl/kcache"))
        os.environ["XDG_CACHE_HOME"] = {str(folder)!r}
        c = case()
        print((graphconv.sync.forward(c.x, c.w, padding=1) == c.y).all())
    """)
    assert (finished.returncode, finished.stdout) == (0, "True\n"), finished.stderr
