"""Draws with the real Graphviz and opens the pages in headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from graphconv.api.debugging.report import DebugReport, entries_of
from graphconv.scheduler.dumps import dump_schedule, dump_timeline, schedule_html, timeline_html
from graphconv.scheduler.run.inspection import Culprit
from tests.scheduler.graphs import (
    HOSTILE,
    HOSTILE_SHOWN,
    hostile,
    in_layers,
    network,
    plan,
    simulated_run,
    slices,
    training,
    uneven_branches,
)

SVG = "{http://www.w3.org/2000/svg}"
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1400,1000 --dump-dom"
)


def drawn_by_graphviz(schedule, title, folder):
    dump_schedule(schedule, folder / "plan.svg", title=title)
    return ElementTree.parse(folder / "plan.svg").getroot()


def test_graphviz_draws_nodes_shapes_and_reuse(tmp_path):
    picture = drawn_by_graphviz(plan(slices(2), workspace_limit=1024), "slices", tmp_path)
    texts = {text.text for text in picture.iter(f"{SVG}text")}
    assert {"slices", "gemm1", "work, queue 0", "columns0", "y[slice 1]: uint8 256"} <= texts
    assert sum("stroke-dasharray" in path.attrib for path in picture.iter(f"{SVG}path")) == 1


def test_names_stay_text_through_dot_and_svg(tmp_path):
    picture = drawn_by_graphviz(plan(hostile()), HOSTILE, tmp_path)
    assert not list(picture.iter(f"{SVG}script"))
    # The title, the node, its operation and the edge.
    assert [text.text for text in picture.iter(f"{SVG}text")].count(HOSTILE_SHOWN) == 4


def test_fragments_can_share_a_notebook():
    schedule = plan(slices(2))
    report = spoiled_report(schedule, "y")._repr_html_()
    for fragment in (schedule_html(schedule, ""), timeline_html([simulated_run(schedule)]), report):
        root = ElementTree.fromstring(fragment)
        assert not {part.tag for part in root.iter()} & {"script", "html", "body", "link"}
        assert not any({"id", "src", "href"} & part.attrib.keys() for part in root.iter())
        rules = re.findall(r"^(.*?) \{", root.find("style").text, re.MULTILINE)
        selectors = [selector for rule in rules for selector in rule.split(", ")]
        assert len(selectors) == root.find("style").text.count("{") + "".join(rules).count(", ")
        assert all(selector.startswith(".graphconv") for selector in selectors)


def spoiled_report(schedule, tensor, title="report"):
    arrays = {name: np.zeros(1) for name in schedule.tasks.tensors} | {tensor: np.full(1, np.nan)}
    entries = entries_of(schedule, arrays)
    node = schedule.steps[entries[tensor].step].node.name
    return DebugReport(title, schedule, entries, Culprit(node, tensor))


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What inspect_pages.js finds in each page. One browser opens them all, since it is slow."""
    browser = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert browser, "these tests need Chromium on PATH"
    folder = tmp_path_factory.mktemp("pages")
    tasks, struct = slices(2), np.array([(7,)], [("taps", "i4")])[0]
    last = tasks.nodes["col2im1"]
    tasks.nodes["col2im1"] = replace(last, arguments=(*last.arguments, struct))
    dump_schedule(plan(tasks, workspace_limit=1024), folder / "small.html", title="small")
    dump_schedule(plan(network(200)), folder / "large.html", title="large")
    dump_schedule(plan(hostile()), folder / "hostile.html", title=HOSTILE)
    runs = [simulated_run(plan(uneven_branches())), simulated_run(plan(hostile()), HOSTILE, 10)]
    dump_timeline(runs, folder / "profile.html")
    step = plan(in_layers(training(90), 3), queues=1)
    times_ms = {each.node.name: 0.01 + index / 1e4 for index, each in enumerate(step.steps)}
    slow = simulated_run(step, "step", 10, times_ms | {"data7": 30})
    dump_timeline([runs[0], slow], folder / "step.html")
    spoiled_report(step, "h20").dump(folder / "report.html")
    spoiled_report(plan(hostile()), HOSTILE, HOSTILE).dump(folder / "hostile_report.html")

    frames = "".join(
        f'<iframe name="{page.stem}" width="1300" height="900" '
        f'srcdoc="{html.escape(page.read_text(encoding="utf-8"))}"></iframe>'
        for page in sorted(folder.glob("*.html"))
    )
    script = Path(__file__).with_name("inspect_pages.js").read_text(encoding="utf-8")
    index = folder / "index.html"
    index.write_text(f'<meta charset="utf-8"><script>{script}</script>{frames}', encoding="utf-8")
    command = [browser, *FLAGS.split(), f"--user-data-dir={folder / 'browser'}", index.as_uri()]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.insert(1, "--no-sandbox")
    done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=180)
    report = re.search(r"<output>(.*)</output>", done.stdout)
    assert report, done.stderr
    return json.loads(html.unescape(report[1]))


@pytest.mark.parametrize("name", ["small", "large", "hostile", "profile", "step", "report"])
def test_a_page_loads_nothing_and_its_boxes_are_legible(seen, name):
    page = seen[name]
    assert (page["links"], page["scripts"]) == (["data:,"], 1)
    assert (page["overflowingLabels"], page["overlappingBoxes"]) == (0, 0)
    assert page["smallestLabel"] >= 10


def test_a_click_shows_a_node_s_launch_arguments_and_source(seen):
    page = seen["small"]
    assert page["nodes"] == ["gemm0", "col2im0", "gemm1", "col2im1"]
    assert page["clicked"] == "col2im1"
    for fact in ("64x2", "8x1", "read columns1: uint8 1024, at offset 0", "#define TILE 8"):
        assert fact in page["inspector"]
    assert "taps: 7" in page["inspector"]
    assert page["selectedBuffers"] == ["columns1"]


def test_the_workspace_map_shows_reuse(seen):
    first, second = seen["small"]["buffers"]
    assert (first["top"], first["bottom"]) == (second["top"], second["bottom"])
    assert first["left"] < first["right"] <= second["left"] < second["right"]


def test_a_large_graph_has_an_overview_and_search_scrolls_to_a_node(seen):
    page = seen["large"]
    assert len(page["nodes"]) >= 200
    assert (page["overview"], seen["small"]["overview"]) == (True, False)
    assert (page["lastVisibleAtFirst"], page["lastVisibleAfterSearch"]) == (False, True)


def test_a_profile_shows_lanes_and_the_critical_path(seen):
    page = seen["profile"]
    assert page["lanes"] == ["upload", "queue 0", "queue 1", "download"]
    assert page["criticalSpans"] == ["n1.0", "join"]
    assert page["selectedCriticalOutline"] == "rgb(207, 34, 46)"


def test_names_stay_text_in_the_browser(seen):
    page = seen["hostile"]
    assert page["title"] == page["clicked"] == page["nodes"][1] == HOSTILE_SHOWN
    assert "// </pre>" in page["inspector"]
    assert seen["profile"]["title"] == "Profile"
    assert HOSTILE_SHOWN in seen["profile"]["rows"]
    assert seen["hostile_report"]["title"] == seen["hostile_report"]["badRow"] == HOSTILE_SHOWN


def test_a_profile_opens_at_its_slowest_layer_with_the_graph_folded(seen):
    page = seen["step"]
    assert page["rows"][0] == "layer25"
    assert page["opening"] == {
        "row": "layer25",
        "spans": ["data7", "weights6", "data6"],
        "boxes": ["layer25 (3 nodes)"],
        "inspector": "layer25",
        "plan": "step",
    }
    assert (len(page["nodes"]), page["darkest"]) == (30, "layer25 (3 nodes)")
    assert page["unfolded"]["boxes"] == ["data7", "weights6", "data6"]
    assert page["longEdges"] > 0


def test_a_click_in_one_view_of_a_profile_selects_in_the_others(seen):
    page = seen["step"]
    for view, name in (("bySpan", "n1.0"), ("byRow", "layer3"), ("byBox", "layer29")):
        assert page[view]["row"] == page[view]["inspector"] == name
        assert page[view]["boxes"][0].startswith(name)
    assert (page["bySpan"]["plan"], page["byRow"]["plan"]) == ("plan", "step")
    assert page["byRow"]["spans"] == ["forward9", "forward10", "forward11"]


def test_the_table_sorts_and_the_timeline_and_the_graph_zoom(seen):
    page = seen["step"]
    assert page["byName"][:4] == ["join", "layer0", "layer1", "layer2"]
    assert page["byRate"][0] == "layer0"
    assert page["byRateAgain"][0] == "layer25"
    assert page["zooms"] == pytest.approx({"timeline": 4, "wheel": 2**0.5, "graph": 0.5}, rel=0.01)
    assert page["ticksAfter"] != page["ticksBefore"]


def test_a_report_opens_at_the_first_bad_value(seen):
    page = seen["report"]
    assert (page["badRow"], page["badBoxes"]) == ("h20", ["layer6 (3 nodes)"])
    assert page["opening"]["row"] == "h20"
    assert page["opening"]["boxes"] == ["layer6 (3 nodes)"]
