"""Stored records: their format, their keys, and what they may decide. No device is used."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import graphconv
from graphconv.kernels.common.target import Target
from graphconv.selection import stored
from graphconv.selection.candidates import tuning_choices
from graphconv.selection.choose import choose, explain_problem, rank_solutions
from graphconv.selection.request import make_request, solver_named
from graphconv.selection.stored import applies_on, key_of
from graphconv.solvers.config import parse_solver_config
from graphconv.tuning.record_format import (
    Depth,
    Measurement,
    Record,
    format_records,
    parse_records,
)
from graphconv.tuning.records import (
    FIRST_STORE,
    RECORD_STORE,
    clear_records,
    export_records,
    import_records,
    list_records,
    save_record,
)
from tests.support.convolutions import make_problem
from tests.support.devices import AVX2_CPU, H100

VERSION_1 = (Path(__file__).parent / "records_version_1.json").read_text()
CPU, GPU = Target(AVX2_CPU), Target(H100)
WEIGHTS = make_problem("backward_weights", 8, 64, 64, (28, 28), (3, 3), padding=1)
OUTSIDER = Measurement("gemm_im2col", "images=1", 5.0)
"""Valid, and never the estimate's choice."""

fuzz = settings(max_examples=200, suppress_health_check=list(HealthCheck))


def key(target=CPU, allow=(), workspace_limit=None, problem=WEIGHTS):
    return key_of(make_request(problem, target, allow, workspace_limit))


def store(*measurements, **options):
    save_record(Record(key(**options), measurements))


def chosen(target=CPU, problem=WEIGHTS, **options):
    return choose(problem, target, **options).solver.name


def test_version_1_is_still_read_and_its_winner_used(monkeypatch):
    monkeypatch.setattr(stored, "kernels_version", lambda: "0123456789abcdef")
    options = {"allow": "atomics", "workspace_limit": 2**26}
    assert import_records(VERSION_1) == 1
    (record,) = list_records()
    assert (applies_on(record, AVX2_CPU), record.searched) == (True, {"gemm_im2col": Depth.QUICK})
    assert json.loads(export_records()) == json.loads(VERSION_1)
    assert choose(WEIGHTS, CPU, **options).config == parse_solver_config(record.winner.config)
    ranked = [(s.solver, s.time_ms, s.measured) for s in rank_solutions(WEIGHTS, CPU, **options)]
    assert ranked == [("gemm_im2col", 2.25, True), ("implicit_gemm", 3.5, True)]
    lines = explain_problem(WEIGHTS, CPU, **options).splitlines()
    assert lines[2].split()[:4] == ["1.", "gemm_im2col", "measured", "2.2500"]
    assert any("implicit_gemm_nhwc" in line and "was wrong" in line for line in lines)


def test_a_folder_of_the_first_release_is_listed_exported_and_cleared_whole():
    fields = json.loads(VERSION_1)["records"][0]["key"]
    FIRST_STORE.put(json.dumps(fields, sort_keys=True), VERSION_1.encode())
    assert json.loads(export_records()) == json.loads(VERSION_1)
    assert not applies_on(list_records()[0], AVX2_CPU)
    assert import_records(VERSION_1) == len(list_records()) == clear_records() == 1
    assert list_records() == []


def test_records_move_to_another_folder_and_can_be_cleared(tmp_path, monkeypatch):
    store(OUTSIDER)
    store(OUTSIDER, target=GPU)
    text = export_records()
    monkeypatch.setenv("GRAPHCONV_CACHE_DIR", str(tmp_path / "other"))
    assert chosen() != "gemm_im2col"
    assert import_records(text.encode("utf-16")) == 2
    assert chosen() == chosen(GPU) == "gemm_im2col"
    assert clear_records() == 2
    assert chosen() != "gemm_im2col"


def test_an_import_with_one_damaged_record_adds_nothing():
    document = json.loads(VERSION_1)
    document["records"].append({"key": 3})
    with pytest.raises(graphconv.Error, match="damaged"):
        import_records(json.dumps(document))
    with pytest.raises(graphconv.Error, match="version 2"):
        import_records(VERSION_1.replace('"version": 1', '"version": 2'))
    assert list_records() == []


def test_a_record_serves_its_own_device_and_problem_only(monkeypatch):
    store(OUTSIDER)
    assert chosen() == "gemm_im2col"
    others = [
        chosen(Target(replace(AVX2_CPU, name="another"))),
        chosen(Target(replace(AVX2_CPU, driver="another"))),
        chosen(Target(AVX2_CPU, backend="portable")),
        chosen(problem=replace(WEIGHTS, input_shape=(9, 64, 28, 28))),
    ]
    monkeypatch.setattr(stored, "kernels_version", lambda: "edited")
    assert "gemm_im2col" not in [*others, chosen()]


def test_named_solvers_take_the_stored_configuration():
    store(OUTSIDER, Measurement("implicit_gemm", "images=2", 6.0))
    assert choose(WEIGHTS, CPU, solver="implicit_gemm").config.images == 2


def test_a_forced_configuration_beats_the_record(monkeypatch):
    store(OUTSIDER)
    monkeypatch.setenv("GRAPHCONV_CONFIG", "images=4")
    assert choose(WEIGHTS, CPU).config.images == 4


def atomic_config():
    request = make_request(WEIGHTS, GPU, "atomics", None)
    choices = tuning_choices(request, solver_named("implicit_gemm"))
    return next(c.solution.config for c in choices if c.config.gemm and c.config.gemm.atomic)


@pytest.mark.parametrize(
    ("solver", "config", "opt_in"),
    [
        ("winograd_wrw_f3x2", "default", "winograd"),
        ("implicit_gemm", "tf32=1", "tf32"),
        ("implicit_gemm", "atomics=1", "atomics"),
        ("implicit_gemm", atomic_config, "atomics"),
    ],
)
def test_a_record_cannot_bring_in_what_allow_forbids(solver, config, opt_in, caplog):
    favourite = Measurement(solver, config() if callable(config) else config, 0.001)
    store(favourite, OUTSIDER, target=GPU, allow=opt_in)
    permitted = choose(WEIGHTS, GPU, allow=opt_in)
    assert opt_in in permitted.solver.needs | permitted.config.needs
    assert not caplog.records

    store(OUTSIDER, target=GPU)
    assert chosen(GPU) == "gemm_im2col"
    assert [s.solver for s in rank_solutions(WEIGHTS, GPU) if s.measured] == ["gemm_im2col"]
    assert not choose(WEIGHTS, GPU, solver="implicit_gemm").config.needs
    assert not caplog.records


@pytest.mark.parametrize(
    ("solver", "config"),
    [
        ("no_such_solver", "default"),
        ("gemm_col2im", "default"),
        ("implicit_gemm", "rm -r"),
        ("implicit_gemm", "backend=cpu,splits=1,atomic=0,rows=0,columns=0,depth=0,transposed=0"),
        ("implicit_gemm", "backend=cpu,splits=1,rows=999999,columns=64,depth=64,transposed=0"),
        ("implicit_gemm_nhwc", "default"),
    ],
)
def test_an_invalid_or_oversized_entry_is_passed_over_with_one_warning(solver, config, caplog):
    limit = choose(WEIGHTS, CPU, solver="implicit_gemm_nhwc").workspace_bytes - 1
    store(Measurement(solver, config, 0.001), OUTSIDER, workspace_limit=limit)
    assert [chosen(workspace_limit=limit) for _ in range(2)] == ["gemm_im2col"] * 2
    assert len(caplog.records) == 1


def test_a_disabled_winner_gives_way_to_the_runner_up(monkeypatch, caplog):
    store(OUTSIDER, Measurement("implicit_gemm_nhwc", "default", 6.0))
    monkeypatch.setenv("GRAPHCONV_DISABLE", "gemm_im2col")
    assert chosen() == "implicit_gemm_nhwc"
    assert not caplog.records


@pytest.mark.parametrize("damage", ["truncated", "not a record", "another key's"])
def test_a_damaged_or_foreign_entry_is_ignored_with_one_warning(damage, caplog):
    store(OUTSIDER)
    (path,) = RECORD_STORE.folder.iterdir()
    if damage == "truncated":
        path.write_bytes(path.read_bytes()[:-9])
    else:
        foreign = format_records([Record(key(GPU), (OUTSIDER,))])
        RECORD_STORE.put(key().subject, b"[1, 2]" if damage == "not a record" else foreign.encode())
    assert "gemm_im2col" not in (chosen(), chosen())
    assert list_records() == []
    assert len(caplog.records) == 1
    store(OUTSIDER)
    assert chosen() == "gemm_im2col"


def test_a_folder_that_cannot_be_written_still_serves_this_process(cache_folder):
    cache_folder.write_text("a file in the folder's place")
    store(OUTSIDER)
    assert chosen() == "gemm_im2col"
    with pytest.raises(graphconv.Error, match="GRAPHCONV_CACHE_DIR"):
        import_records(VERSION_1)


def places(value):
    """Every (container, index) in a JSON value."""
    indices = {dict: list, list: lambda items: range(len(items))}.get(type(value), lambda _: ())
    for index in indices(value):
        yield value, index
        yield from places(value[index])


odd_text = st.text(st.characters(exclude_categories=()), max_size=8)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | odd_text | st.just(10**400),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(odd_text, inner, max_size=2),
    max_leaves=4,
)


@st.composite
def altered_records(draw):
    document = json.loads(VERSION_1)
    container, index = draw(st.sampled_from(list(places(document))))
    if draw(st.integers(0, 4)):
        container[index] = draw(json_values)
    else:
        del container[index]
    return json.dumps(document)


@fuzz
@given(altered_records() | st.binary() | st.sampled_from(["[" * 10**5, "9" * 10**5, "NaN", ""]))
def test_reading_anything_gives_records_or_a_graphconv_error(text):
    try:
        records = parse_records(text)
    except graphconv.Error:
        return
    assert parse_records(format_records(records)) == records
    assert import_records(text) == len(records)


@pytest.mark.parametrize("target", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@settings(fuzz, max_examples=60)
@given(st.data())
def test_any_numbers_in_a_stored_configuration_leave_a_permitted_plan(target, dtype, data):
    problem = make_problem("backward_weights", 8, 64, 64, (28, 28), (3, 3), dtype, layout="NHWC")
    clear_records()
    sound = choose(problem, target, solver="implicit_gemm").solution.config
    pairs = dict(pair.split("=") for pair in f"images=0,tf32=0,max_splits=0,{sound}".split(","))
    for name in data.draw(st.lists(st.sampled_from(sorted(pairs)), min_size=1, max_size=2)):
        pairs[name] = data.draw(st.sampled_from([0, 1, 2, 3, 7, 64, 1000, 2**31, 10**10 - 1]))
    config = ",".join(f"{name}={value}" for name, value in pairs.items())
    limit = 2**22
    entry = Measurement("implicit_gemm", config, 0.001)
    store(entry, target=target, problem=problem, workspace_limit=limit)
    choice = choose(problem, target, workspace_limit=limit)
    assert choice.workspace_bytes <= limit
    assert not any(gemm.tf32 or config.atomic for gemm, config in choice.gemms)
