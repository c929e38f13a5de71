import pytest

from tests.support.examples import run_example


@pytest.mark.parametrize(
    "name", ["debugging", "deconvolution", "pipeline", "resnet18", "service", "text_detection"]
)
def test_help_prints_the_usage(name):
    run = run_example(name, "--help")
    assert (run.returncode, run.stderr) == (0, "")
    assert run.stdout.startswith("usage:")


@pytest.mark.parametrize(("name", "paths"), [("pipeline", 2), ("resnet18", 1)])
def test_a_missing_path_is_named(name, paths, tmp_path):
    run = run_example(name, *[tmp_path / "missing"] * paths)
    assert run.returncode == 2
    assert "missing is not a f" in run.stderr
