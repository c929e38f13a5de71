"""What an editor, a type checker and a notebook show."""

import copy
import inspect
import pickle
import pydoc
import re
import subprocess
import sys
import textwrap
from operator import attrgetter
from pathlib import Path
from typing import get_args

import pytest

import graphconv
from graphconv.kernels.common.expression import ACTIVATIONS
from tests.support.runtimes import case

SELECTION = {"allow", "workspace_limit", "runtime"}
GEOMETRY = {"stride", "padding", "dilation", "groups", "transposed", "output_padding", "layout"}
CALL = GEOMETRY | SELECTION | {"solver", "out"}
KEYWORDS = {
    "forward": CALL | {"activation"},
    "backward_data": CALL,
    "backward_weights": CALL,
    "backward": CALL | {"needs"},
    "backward_bias": {"layout", "out", "runtime"},
    "plan": SELECTION | {"solver"},
    "find": SELECTION,
}
KEYWORDS |= {f"sync.{name}": keywords for name, keywords in KEYWORDS.items()} | {
    "explain": SELECTION,
    "solutions": SELECTION,
    "Graph.forward": GEOMETRY | {"activation", "allow", "solver", "name"},
    "Graph.max_pool": {"stride", "padding", "dilation", "ceil_mode", "layout", "name"},
}


def keywords_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}


@pytest.mark.parametrize("name", KEYWORDS)
def test_help_and_completion_show_every_option(name):
    function = attrgetter(name)(graphconv)
    assert keywords_of(function).keys() == KEYWORDS[name]
    assert all(f"{keyword}=" in pydoc.render_doc(function) for keyword in KEYWORDS[name])


def test_no_public_function_hides_its_options():
    for owner in (graphconv, graphconv.sync, graphconv.Graph):
        for name, function in inspect.getmembers(owner, inspect.isfunction):
            assert name.startswith("_") or "**options" not in str(inspect.signature(function))


def test_the_defaults_that_help_shows_are_the_real_ones():
    shown, real = keywords_of(graphconv.forward), keywords_of(graphconv.Problem)
    assert all(shown[name] == real[name] for name in GEOMETRY)
    assert get_args(graphconv.Activation) == ACTIVATIONS


def convolution_graph(name):
    c, graph = case(), graphconv.Graph()
    x, w = graph.input("x", c.x.shape), graph.input("w", c.w.shape)
    graph.output("y", graph.forward(x, w, padding=1, name=name))
    return graph


def test_every_class_that_a_repr_names_can_be_imported():
    c, graph = case(), convolution_graph("layer")
    plan = graphconv.sync.plan(graph)
    with graphconv.profile() as profile:
        plan(c.x, c.w)
    spread = graphconv.sync.plan(c.problem, solver="implicit_gemm_nhwc")
    things = [
        *(graph, graph.input("z", (1,)), plan, *plan.operations, spread.buffers, c.problem),
        *(profile, profile.nodes, profile.plans, plan.debug(c.x, c.w)),
        *(graphconv.Runtime(), graphconv.Runtime().stats(), graphconv.Model(lambda graph: None)),
    ]
    names = re.findall(r"(?<=<graphconv\.)[\w.]+|\b[A-Z]\w+(?=\(\w+=)", repr(things))
    assert {"Plan", "sync.BlockingPlan", "Buffer", "NodeTime", "RuntimeStats"} <= set(names)
    assert all(inspect.isclass(attrgetter(name)(graphconv)) for name in names)


def test_explain_is_a_str_that_shows_as_a_table():
    problem = graphconv.Problem("backward_weights", (2, 8, 16, 16), (4, 8, 3, 3))
    text = graphconv.explain(problem)
    assert isinstance(text, str)
    assert repr(text) == text
    (family,) = (line for line in text.splitlines() if "winograd_wrw" in line)
    assert "it needs allow='winograd' (f3x2, f3x3" in family
    assert text._repr_html_().count("<tr>") == len(text.splitlines()) - 1
    for copied in (copy.deepcopy(text), pickle.loads(pickle.dumps(text))):
        assert (copied, copied._repr_html_()) == (text, text._repr_html_())


def test_solutions_and_operations_are_lists_that_show_as_tables():
    ranked = graphconv.solutions(case().problem)
    assert ranked == list(ranked)
    assert [line.split()[1] for line in repr(ranked).splitlines()[1:]] == [s.solver for s in ranked]
    plan = graphconv.sync.plan(convolution_graph("<script>"))
    page = graphconv.PlannedOperations(plan.operations)._repr_html_()
    assert "&lt;script&gt;" in page
    assert "<script>" not in page


TYPED_PROGRAM = """
    from typing import Any, assert_type
    from numpy.typing import NDArray
    from pyopencl.array import Array
    import graphconv, graphconv.onnx
    from graphconv import sync

    Host = NDArray[Any]

    async def main(h: Host, d: Array, problem: graphconv.Problem, graph: graphconv.Graph) -> None:
        options: graphconv.Options = {"stride": 2, "layout": "NHWC", "allow": ["tf32"]}
        assert_type(await graphconv.forward(h, h, h, activation="gelu", **options), Host)
        assert_type(await graphconv.forward(h, d, padding="same"), Array)
        assert_type(await graphconv.backward_data(d, h, (1, 2, 3)), Array)
        assert_type(sync.backward_weights(h, h, (1, 2, 3), allow="winograd"), Host)
        assert_type(sync.backward(d, d, d)[0], Array)
        assert_type(sync.backward_bias(d), Array)
        assert_type(await (await graphconv.plan(problem))(h, w=h), Host)
        assert_type(sync.plan(graph)(d), dict[str, Array])
        assert_type(await graphconv.onnx.load("m.onnx")(x=h), dict[str, Host])
        assert_type(sync.find(problem)[0], graphconv.Solution)
        assert_type(sync.find(graph)[0], graphconv.PlannedOperation)
        await graphconv.forward(d, d, out=h)
        await graphconv.forward(h, h, layout="NHCW")  # wrong
        await graphconv.forward(h, h, strides=2)  # wrong
        await graphconv.forward([1.0], h)  # wrong
        sync.forward(h, h, activation="gleu")  # wrong
        sync.forward(h, h, padding="sane")  # wrong
        sync.plan(problem, allow=["fast"])  # wrong
        graphconv.Model(print, allow="tf16")  # wrong
        graph.max_pool(graph.input("x", (1, 2, 3)), 2, layout="NHCW")  # wrong
        graphconv.Problem("forward", (1, 2, 3), (1, 2, 3), layout="NHCW")  # wrong
"""


def test_mypy_types_results_and_catches_misspelt_values(tmp_path):
    """It shares the cache of `run.py lint`."""
    pytest.importorskip("mypy")
    pytest.importorskip("onnx")
    program = tmp_path / "program.py"
    program.write_text(textwrap.dedent(TYPED_PROGRAM))
    command = [sys.executable, "-m", "mypy", program]
    root = Path(__file__).parents[2]
    run = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    found = {int(line) for line in re.findall(r"program\.py:(\d+): error", run.stdout)}
    lines = enumerate(TYPED_PROGRAM.splitlines(), 1)
    assert found == {number for number, line in lines if line.endswith("# wrong")}, run.stdout
