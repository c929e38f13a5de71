from pathlib import Path

import pytest

from graphconv.scheduler.device.programs import KERNEL_STORE
from tests.cli.test_conv import SHAPE


def test_records_are_shown_exported_cleared_and_imported(cli):
    assert "Tuning records: 0\n" in cli("cache").out
    status, out, _ = cli(f"conv {SHAPE} -F 1 -t 1")
    assert status == 0
    assert "solutions available" not in out  # find is the default
    winner = out.split("Solution: ")[1].split()[0].partition("/")[2]
    shown = cli("cache show").out
    assert "Tuning records: 1\n" in shown
    assert winner in shown.splitlines()[-1].split()
    assert SHAPE in shown

    assert cli("cache export records.json").out == "Tuning records exported: 1\n"
    assert cli("cache clear records").out == "Tuning records removed: 1\n"
    assert "Tuning records: 0\n" in cli("cache").out
    assert cli("cache import records.json").out == "Tuning records imported: 1\n"
    assert cli("cache").out == shown


def test_import_says_that_an_older_release_s_records_are_not_used(cli):
    older = Path(__file__).parents[1] / "tuning" / "records_version_1.json"
    status, out, _ = cli(f"cache import {older}")
    assert status == 0
    assert "imported: 1\nOf those, 0 apply here.\n" in out
    assert "; unused)" in cli("cache").out


def test_clear_removes_kernels_and_nothing_foreign(cli):
    KERNEL_STORE.put("key", bytes(2**20))
    foreign = KERNEL_STORE.folder / "notes.txt"
    foreign.write_text("mine")
    cli("cache clear records")
    assert "Compiled kernels: 1 (1.0 MiB)" in cli("cache").out
    assert "Compiled kernels removed: 1" in cli("cache clear").out
    assert list(KERNEL_STORE.folder.iterdir()) == [foreign]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cache wipe", "cache takes show"),
        ("cache export", "cache takes show"),
        ("cache import missing", "missing: No such file"),
        ("cache import damaged", "cannot import damaged: "),
    ],
)
def test_refusals(cli, line, message):
    Path("damaged").write_text("{")
    status, out, err = cli(line)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
