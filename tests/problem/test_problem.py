import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

from graphconv.errors import ProblemError
from graphconv.problem.problem import Problem
from tests.support.convolutions import random_problem

X, W = (2, 4, 9, 8), (6, 4, 3, 2)


def test_equivalent_spellings_are_one_problem():
    plain = Problem("forward", X, W, stride=2, padding=1)
    spelled = Problem(
        "forward",
        list(X),
        np.array(W),
        np.dtype(">f4"),
        stride=[np.int64(2), 2],
        padding=((1, 1), 1),
        layout=("NCW", "NCDHW", "NCHW"),
    )
    assert spelled == plain
    assert hash(spelled) == hash(plain)
    assert dataclasses.replace(plain) == pickle.loads(pickle.dumps(plain)) == plain
    with pytest.raises(dataclasses.FrozenInstanceError):
        plain.groups = 2


@pytest.mark.parametrize(
    ("x", "w", "options", "padding"),
    [
        ((1, 1, 9), (1, 1, 3), {"padding": (2, 0)}, ((2, 0),)),
        ((1, 1, 9), (1, 1, 3), {"padding": [(2, 0)]}, ((2, 0),)),
        (X, W, {"padding": (2, 0)}, ((2, 2), (0, 0))),
        (X, W, {"padding": "valid"}, ((0, 0), (0, 0))),
        (X, W, {"padding": "same"}, ((1, 1), (0, 1))),
        (X, W, {"padding": "same", "stride": 2, "dilation": 2}, ((2, 2), (0, 1))),
        (X, W, {"padding": "same", "stride": 5}, ((0, 0), (0, 0))),
    ],
)
def test_every_form_of_padding(x, w, options, padding):
    assert Problem("forward", x, w, **options).padding == padding


def test_output_shapes_match_pytorch():
    rng = np.random.default_rng(0)
    for _ in range(100):
        problem = random_problem(rng, "forward", layout="NCHW", padding=int(rng.integers(3)))
        name = f"conv{'_transpose' * problem.transposed}{problem.rank}d"
        y = getattr(torch.nn.functional, name)(
            torch.zeros(problem.input_shape),
            torch.zeros(problem.weight_shape),
            stride=problem.stride,
            padding=problem.padding[0][0],
            dilation=problem.dilation,
            groups=problem.groups,
            **({"output_padding": problem.output_padding} if problem.transposed else {}),
        )
        assert problem.output_shape == y.shape


def test_operands_and_result_follow_direction_and_layout():
    x, w, y = (2, 9, 8, 4), (6, 2, 3, 2), (2, 7, 7, 6)
    options = {"groups": 2, "layout": ("NHWC", "NCHW", "NHWC")}
    forward = Problem("forward", x, w, "int8", bias=True, **options)
    assert forward.operands == {"x": (x, "int8"), "w": (w, "int8"), "bias": ((6,), "int32")}
    assert forward.result == ("y", y, "int32")
    assert forward.flops == 2 * 2 * 7 * 7 * 6 * 2 * 3 * 2
    data = Problem("backward_data", x, w, "bfloat16", **options)
    assert list(data.operands) == ["dy", "w"]
    assert data.result == ("dx", x, ml_dtypes.bfloat16)
    weights = Problem("backward_weights", x, w, **options)
    assert list(weights.operands) == ["x", "dy"]
    assert weights.result == ("dw", w, "float32")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"direction": "fwd"}, "direction is 'fwd'; use 'forward'"),
        ({"input_shape": (4, 9)}, "input_shape is .*3 to 5 sizes"),
        ({"input_shape": None}, "input_shape is None"),
        ({"input_shape": (2, 4, 9)}, "differ in length"),
        ({"input_shape": (2, 4, 0, 8)}, "input_shape .* holds 0"),
        ({"input_shape": (-1, 4, 9, 8)}, "holds -1"),
        ({"input_shape": (2, 4, 9.0, 8)}, "holds 9.0"),
        ({"input_shape": (2, 5, 9, 8)}, "has 5 channels.*takes 4"),
        ({"weight_shape": (0, 4, 3, 2)}, "weight_shape .* holds 0"),
        ({"weight_shape": (6, 4, 10, 2)}, "no cells.*pad more"),
        ({"layout": "NHWC"}, r"\(K, \.\.\., C/groups\)"),
        ({"layout": "CHWN"}, "layout is 'CHWN'"),
        ({"layout": ("NCHW", "NCHW")}, "or three"),
        ({"dtype": "int32"}, "dtype is int32"),
        ({"dtype": None}, "dtype is None"),
        ({"dtype": "floaty"}, "dtype is 'floaty'"),
        ({"dtype": "int8", "direction": "backward_data"}, "forward only"),
        ({"stride": 0}, "stride is 0"),
        ({"stride": True}, "stride is True"),
        ({"stride": "2"}, "stride is '2'"),
        ({"stride": (1, 1, 1)}, "3 entries for 2"),
        ({"dilation": (1, -1)}, "dilation .* holds -1"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": "full"}, "padding is 'full'"),
        ({"padding": ((1, 2, 3), 0)}, r"\(before, after\)"),
        ({"groups": 3}, "does not divide the 4 channels"),
        ({"groups": 4, "weight_shape": (6, 1, 3, 2)}, "does not divide the 6 filters"),
        ({"output_padding": 1, "stride": 2}, "transposed is False"),
        ({"transposed": True}, r"\(C, K/groups, \.\.\.\)"),
        ({"transposed": True, "weight_shape": (4, 6, 3, 2), "padding": "same"}, "'same'"),
        ({"transposed": True, "weight_shape": (4, 6, 3, 2), "output_padding": 1}, "below"),
        ({"transposed": True, "weight_shape": (4, 6, 3, 2), "padding": 6}, "less padding"),
        ({"transposed": "yes"}, "transposed is 'yes'"),
        ({"bias": np.ones(6)}, "bias is .*True or False"),
        ({"bias": True, "direction": "backward_weights"}, "backward_bias"),
        ({"activation": "softmax"}, "activation is 'softmax'"),
        ({"activation": "relu", "direction": "backward_data"}, "before the activation"),
        ({"stride": 10**5000}, "enormous.*limit"),
        ({"padding": 2**29}, "cells on an axis.*limit"),
        ({"input_shape": (1, 4, 10**9, 10**9)}, "pixels.*limit"),
        ({"input_shape": (10**9, 4, 10**4, 10**4)}, "elements.*limit"),
        ({"input_shape": (10**5, 4, 1000, 1000)}, "pixels in the batch.*limit"),
        ({"transposed": True, "weight_shape": (4, 6, 3, 2), "stride": 10**9}, "limit"),
        (
            {
                "direction": "backward_data",
                "weight_shape": (6, 4, 99, 99),
                "stride": 99,
                "padding": 50,
            },
            "tiles.*limit",
        ),
    ],
)
def test_nonsense_is_refused_by_name(changes, words):
    arguments = {"direction": "forward", "input_shape": X, "weight_shape": W} | changes
    with pytest.raises(ProblemError, match=words):
        Problem(**arguments)


def test_an_int8_sum_that_can_leave_int32_is_refused():
    Problem("forward", (1, 2**17 - 1, 1), (1, 2**17 - 1, 1), "int8")
    with pytest.raises(ProblemError, match="could leave int32"):
        Problem("forward", (1, 2**16, 2), (1, 2**16, 2), "int8")
    # Only half of these taps meet any one cell.
    Problem("forward", (1, 2**16, 2), (2**16, 1, 2), "int8", transposed=True, stride=2)
    with pytest.raises(ProblemError, match="could leave int32"):
        Problem("forward", (1, 2**16, 2), (2**16, 1, 2), "int8", transposed=True)


def test_an_activation_survives_the_command_line_and_needs_floats():
    problem = Problem("forward", (1, 2, 3, 3), (4, 2, 1, 1), activation="hard_swish")
    assert Problem.from_command(problem.command) == [problem]
    with pytest.raises(ProblemError, match="int8 takes only 'relu'"):
        Problem("forward", (1, 2, 3, 3), (4, 2, 1, 1), "int8", activation="relu6")
