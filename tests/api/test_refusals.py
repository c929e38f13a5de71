"""Bad calls raise before anything is enqueued, and leave `out` as it was."""

from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import graphconv
from graphconv import ProblemError
from graphconv.scheduler.run.dispatcher import Dispatcher
from tests.support.runtimes import case

C = case()
X, W, Y = C.x, C.w, C.y


@pytest.fixture
def out():
    graphconv.sync.forward(X, W, padding=1, stride=1)  # a cached plan must not let anything past
    array = np.full_like(Y, 7)
    with mock.patch.object(Dispatcher, "execute") as submit:
        submit.side_effect = AssertionError("a run was started")
        yield array
    assert (array == 7).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X[0]}, "differ in length"),
        ({"x": X[:, :3]}, "3 channels"),
        ({"x": X.tolist()}, "x is a list"),
        ({"w": None}, "w is None"),
        ({"x": np.ma.masked_less(X, 0)}, "masked"),
        ({"x": X.astype("i4"), "w": W.astype("i4")}, "int32"),
        ({"x": X.astype(object)}, "object"),
        ({"w": W.astype("f8")}, r"w is float64.*w\.astype\('float32'\)"),
        ({"bias": np.zeros(5, "f4")}, r"bias has shape \(5,\).*\(4,\)"),
        ({"bias": np.zeros(4, "f2")}, "bias is float16"),
        ({"activation": "softmax"}, "activation"),
        ({"stride": 0}, "stride"),
        ({"stride": 1.0}, "stride"),
        ({"stride": True}, "stride"),
        ({"padding": -1}, "padding"),
        ({"groups": 3}, "groups"),
        ({"layout": "CHWN"}, "layout"),
        ({"dilation": 9}, "no cells"),
        ({"allow": "fast"}, "allow"),
        ({"workspace_limit": -1}, "workspace_limit"),
        ({"runtime": "cpu"}, "runtime is 'cpu'"),
        ({"strides": 1}, "no option 'strides'; did you mean 'stride'"),
        ({"padding": 0}, r"out has shape \(2, 4, 8, 8\).*\(2, 4, 6, 6\)"),
    ],
)
async def test_a_bad_forward_is_refused(out, changes, message):
    with pytest.raises(ProblemError, match=message):
        await graphconv.forward(**{"x": X, "w": W, "padding": 1, "stride": 1, "out": out} | changes)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Y.astype("f8"), "out is float64"),
        (lambda: Y.tolist(), "out is a list"),
        (lambda: np.broadcast_to(Y, Y.shape), "read-only"),
        (lambda: as_strided(Y.copy(), strides=(0, *Y.strides[1:])), "cells share memory"),
        (lambda: X, "overlaps x"),
        (lambda: X[::-1], "overlaps x"),
    ],
)
async def test_a_bad_out_is_refused(out, make, message):
    with pytest.raises(ProblemError, match=message):
        await graphconv.forward(X, W, padding=1, out=make())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: graphconv.backward_data(Y, W, X.shape, out=out), "dy has shape"),
        (lambda out: graphconv.backward_data(Y, W, (2, 4, 8.0, 8), out=out), "input_shape"),
        (lambda out: graphconv.backward_data(Y, W, X, out=out), "input_shape"),
        (lambda out: graphconv.backward_data(Y, W, X.shape, bias=True), "no option 'bias'"),
        (lambda out: graphconv.backward_weights(X, Y[:1], W.shape, padding=1), "dy has shape"),
        (lambda out: graphconv.backward_bias(Y[0, 0]), "dy's shape"),
        (lambda out: graphconv.backward_bias(Y, out=out), "out has shape"),
        (lambda out: graphconv.backward_bias(Y.astype("i1")), "int8"),
        (lambda out: graphconv.backward(X, W, Y, padding=1, out=out), "tuple"),
        (lambda out: graphconv.backward(X, W, Y, padding=1, needs=(1, 1)), "three flags"),
        (
            lambda out: graphconv.backward(X, W, Y, needs=(0, 1, 1), out=(out, None, None)),
            "array for dx",
        ),
        (
            lambda out: graphconv.backward(X, W, Y, padding=1, out=(out, None, out[0, 0, 0, :4])),
            "db overlaps out for dx",
        ),
        (lambda out: graphconv.plan("conv -n 1"), "graphconv.Problem"),
        (lambda out: graphconv.plan(C.problem, stride=2), "no option 'stride'"),
    ],
)
async def test_the_other_functions_refuse_bad_calls(out, call, message):
    with pytest.raises(ProblemError, match=message):
        await call(out)


async def test_a_plan_refuses_other_operands_than_its_own(out):
    plan = await graphconv.plan(C.problem)
    for operands, named in [((X,), {}), ((X, W, W), {}), ((X, W), {"x": X}), ((X,), {"v": W})]:
        with pytest.raises(ProblemError, match=r"takes the operands \(x, w\)"):
            await plan(*operands, out=out, **named)
    with pytest.raises(ProblemError, match="x has shape"):
        await plan(X[:1], W, out=out)


async def test_a_solver_that_cannot_run_says_why(out):
    with pytest.raises(graphconv.SolverError, match="implicit_gemm"):
        await graphconv.forward(X, W, padding=1, out=out, solver="unheard_of")
    with pytest.raises(graphconv.WorkspaceError) as caught:
        await graphconv.forward(
            X, W, padding=1, out=out, solver="implicit_gemm_nhwc", workspace_limit=0
        )
    assert caught.value.required_bytes >= X.nbytes


async def test_a_tensor_too_large_for_the_device_is_refused_without_being_copied(out):
    x = np.broadcast_to(np.float32(1), (2**28, 4, 32, 32))
    with pytest.raises(graphconv.Error, match=r"limit|largest allocation"):
        await graphconv.forward(x, W, padding=1)


@pytest.mark.parametrize(
    "options",
    [
        {"queues": 0},
        {"queues": 1.5},
        {"memory_limit": -1},
        {"memory_limit": "1GiB"},
        {"backend": "cuda"},
        {"device": 1.5},
    ],
)
def test_a_runtime_refuses_bad_options(options):
    with pytest.raises(ProblemError, match=next(iter(options))):
        graphconv.Runtime(**options)


def test_a_misspelt_keyword_is_named_wherever_it_is_given():
    with pytest.raises(ProblemError, match="did you mean 'layout'"):
        graphconv.sync.backward_bias(Y, layuot="NCHW")
    with pytest.raises(ProblemError, match="did you mean 'stride'"):
        graphconv.Problem("forward", X.shape, W.shape, strides=2)
