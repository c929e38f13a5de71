"""The closed form that find checks results against."""

import numpy as np
import pytest

from graphconv.problem.reference import reference
from graphconv.tuning.probe import make_probe
from tests.support.convolutions import make_problem, random_problem


def cells(pattern, shape):
    return (pattern.left.T.astype(np.float64) @ pattern.right).reshape(shape)


def test_the_closed_form_is_the_convolution_of_the_operands():
    rng = np.random.default_rng(0)
    nonzero = 0
    for _ in range(150):
        problem = random_problem(rng)
        probe = make_probe(problem)
        operands = [cells(probe.operands[n], shape) for n, (shape, _) in problem.operands.items()]
        assert all(np.isin(np.abs(operand), (1, 3)).all() for operand in operands)
        result = cells(probe.result, problem.result[1])
        assert np.abs(result).max() <= probe.magnitude
        nonzero += result.any()
        if problem.activation:
            result = np.maximum(result, 0)
        np.testing.assert_array_equal(result, reference(problem, *operands), problem.command)
    assert nonzero > 135


@pytest.mark.parametrize("direction", ["forward", "backward_data", "backward_weights"])
def test_a_real_layer_takes_small_tables_and_stays_within_float16(direction):
    problem = make_problem(direction, 4096, 64, 64, (224, 224), (7, 7), "float16", padding=3)
    probe = make_probe(problem)
    patterns = [*probe.operands.values(), probe.result]
    assert sum(table.nbytes for pattern in patterns for table in pattern) < 20e6
    left, right = (np.abs(table).max(axis=1) for table in probe.result)
    assert 0 < left @ right < np.finfo(np.float16).max
    for pattern in probe.operands.values():
        corner = pattern.left[:, :50].T @ pattern.right[:, :50]
        assert np.abs(corner).min() >= np.finfo(np.float16).smallest_normal
