import math
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from graphconv.problem import reference as reference_module
from graphconv.problem.accuracy import deviation, error_limit
from graphconv.problem.problem import Problem
from graphconv.problem.reference import reference, reference_bias_gradient
from tests.cli.strategies import problems


def integer_operands(problem):
    rng = np.random.default_rng(0)
    return [rng.integers(-9, 10, shape).astype(dtype) for shape, dtype in problem.operands.values()]


def torch_forward(problem, x, w, bias):
    """PyTorch pads both sides alike, so pad before the convolution, or crop after it."""
    functional = torch.nn.functional
    options = {"stride": problem.stride, "dilation": problem.dilation, "groups": problem.groups}
    if problem.transposed:
        y = getattr(functional, f"conv_transpose{problem.rank}d")(x, w, **options)
        y = functional.pad(y, [n for extra in problem.output_padding[::-1] for n in (0, extra)])
        y = functional.pad(y, [-n for pair in problem.padding[::-1] for n in pair])
    else:
        x = functional.pad(x, [n for pair in problem.padding[::-1] for n in pair])
        y = getattr(functional, f"conv{problem.rank}d")(x, w, **options)
    y = y if bias is None else y + bias.reshape(-1, *[1] * problem.rank)
    return y.relu() if problem.activation else y


def torch_result(problem, operands):
    given = {
        name: torch.from_numpy(array.astype(np.float64))
        for name, array in zip(problem.operands, operands, strict=True)
    }
    x = given.get("x", torch.zeros(problem.input_shape, dtype=torch.float64)).requires_grad_()
    w = given.get("w", torch.zeros(problem.weight_shape, dtype=torch.float64)).requires_grad_()
    x_axis, w_axis, y_axis = (-1 if layout == "NHWC" else 1 for layout in problem.layout)
    y = torch_forward(problem, x.movedim(x_axis, 1), w.movedim(w_axis, 1), given.get("bias"))
    y = y.movedim(1, y_axis)
    if problem.direction == "forward":
        return y.detach().numpy()
    wanted = x if problem.direction == "backward_data" else w
    return torch.autograd.grad(y, wanted, given["dy"])[0].numpy()


@settings(max_examples=300)
@given(problems(), st.sampled_from([2**21, 2000, 300]))
def test_reference_equals_pytorch_whatever_the_block_size(problem, block_elements):
    operands = integer_operands(problem)
    with mock.patch.object(reference_module, "BLOCK_ELEMENTS", block_elements):
        result = reference(problem, *operands)
    assert result.dtype == (np.int64 if problem.dtype == np.int8 else np.float64)
    assert result.shape == problem.result[1]
    np.testing.assert_array_equal(result, torch_result(problem, operands))


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
def test_one_large_image_needs_little_memory_beyond_the_result(direction):
    problem = Problem(direction, (1, 4, 400, 400), (2, 4, 9, 9))  # 400 MB of columns
    operands = integer_operands(problem)
    tracemalloc.start()
    result = reference(problem, *operands)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - result.nbytes < 50e6


def test_bias_gradient_sums_all_but_the_channels():
    dy = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    assert reference_bias_gradient(dy, "NCHW").tolist() == [60, 92, 124]
    assert reference_bias_gradient(dy, "NHWC").tolist() == [60, 66, 72, 78]


def test_deviation_is_relative_to_the_largest_magnitude_in_either_tensor():
    found = deviation(np.float32([[1, 2], [3, -8]]), np.float64([[1, 2], [0, -4]]))
    assert (found.rms, found.worst, found.worst_index) == (2.5 / 8, 0.5, (1, 1))


def test_one_wrong_cell_fails_although_the_mean_hides_it():
    expected = np.ones((3, 400_000))
    result = expected.astype(np.float32)
    result[2, 7] += 1e-4
    found = deviation(result, expected)
    assert found.rms < error_limit(result.dtype)
    assert not found.within(error_limit(result.dtype))
    assert found.worst_index == (2, 7)


@pytest.mark.parametrize(
    ("got", "wanted", "rms"),
    [
        (math.nan, 1.0, math.inf),
        (1.0, math.nan, math.inf),
        (math.inf, 60000.0, math.inf),
        (-math.inf, 1e6, math.inf),
        (math.inf, 1e6, 0.0),
        (math.nan, math.nan, 0.0),
    ],
)
def test_a_nonfinite_cell_passes_only_where_the_reference_rounds_to_it(got, wanted, rms):
    assert deviation(np.float16([2, got]), np.float64([2, wanted])).rms == rms
