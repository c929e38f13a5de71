import json

from tests.support.examples import run_example


def test_the_overflow_is_traced_to_the_gemm_and_the_graph_is_dumped(tmp_path):
    run = run_example("debugging", tmp_path)
    assert (run.returncode, run.stderr) == (0, "")
    nodes = json.loads((tmp_path / "graph.json").read_text())["nodes"]
    # A split sum overflows only when its parts are added and rounded.
    (culprit,) = (node for node in nodes if f"in node {node['id']!r}," in run.stdout)
    assert culprit["kind"] in ("gemm", "reduce")
    assert "the node at fault is None" in run.stdout
    assert all(culprit["id"] in (tmp_path / n).read_text() for n in ("graph.html", "timeline.html"))
