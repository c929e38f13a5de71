"""ONNX's own tests of single operators, through `Backend`, with ONNX's comparison."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

from graphconv import ProblemError
from graphconv.onnx import Backend
from graphconv.onnx.operators import OPERATORS
from tests.support.markers import long

CORE = """
    Conv ConvTranspose Gemm MatMul BatchNormalization InstanceNormalization GroupNormalization
    LayerNormalization LRN MaxPool AveragePool GlobalAveragePool GlobalMaxPool Relu LeakyRelu PRelu
    Elu Sigmoid HardSigmoid HardSwish Gelu Mish Softplus Tanh Erf Clip Softmax LogSoftmax Add Sub
    Mul Div Pow Sqrt Reciprocal Exp Log Abs Neg Floor Ceil Sin Cos Min Max Sum Where Equal Less
    Greater Not And Or Cast Identity Dropout Constant ConstantOfShape Shape Range Reshape Flatten
    Squeeze Unsqueeze Transpose Concat Split Slice Gather Expand Tile Pad Resize DepthToSpace
    SpaceToDepth ReduceMean ReduceSum ReduceMax ReduceMin ReduceL2 ArgMax
""".split()  # noqa: SIM905
REFUSED = re.compile(r"test_training_dropout(_default)?(_mask)?|.*large.*is_1_ceil_mode_is_True")
"""Of the usual cases: those that expect NumPy's random numbers, and one that ONNX Runtime fails."""
ROUNDED_AT_EACH_STEP = re.compile("test_attention_4d_causal_fp16(_expanded)?")
"""These expect float16's own rounding errors, some of which fusion does not make."""
PARTS = 32


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def operator_of(case):
    first, *rest = case.model.graph.node
    return None if rest or "_expanded" in case.name else first.op_type


def is_usual(case):
    """Of a core operator, in float32. The logical ones have no such case."""
    graph, kinds = case.model.graph, onnx.TensorProto
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    if operator_of(case) in ("Not", "And", "Or", "Equal"):
        return types <= {kinds.BOOL, kinds.INT32}
    others = {kinds.INT32, kinds.INT64, kinds.BOOL}
    others |= {kinds.FLOAT16} if operator_of(case) == "Cast" else set()
    return operator_of(case) in CORE and types - others == {kinds.FLOAT}


def arrays(values):
    tensors = (
        onnx.numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for v in values
    )
    return [np.asarray(v) if isinstance(v, np.generic | int | float) else v for v in tensors]


def refusals(cases):
    """Runs them all. A wrong value fails the test."""
    refused, wrong = {}, []
    for case in cases:
        try:
            prepared = Backend.prepare(case.model)
            for inputs, expected in case.data_sets:
                results = prepared.run(arrays(inputs))
                Runner.assert_similar_outputs(arrays(expected), results, case.rtol, case.atol)
        except ProblemError as error:
            refused[case.name] = str(error)
        except AssertionError as error:
            wrong.append(f"{case.name}: {error}")
    assert not wrong, "\n".join(wrong)
    return refused


@pytest.mark.parametrize("operator", CORE)
def test_the_float32_cases(operator, cases):
    chosen = [case for case in cases if operator_of(case) == operator and is_usual(case)]
    assert chosen
    refused = refusals(chosen)
    assert [*refused] == [case.name for case in chosen if REFUSED.fullmatch(case.name)], refused
    assert all(
        re.search(f"{operator} with .* not supported", message) for message in refused.values()
    )


@long
@pytest.mark.parametrize("part", range(PARTS))
def test_no_other_case_gives_a_wrong_value(part, cases):
    others = [c for c in cases if not (is_usual(c) or ROUNDED_AT_EACH_STEP.fullmatch(c.name))]
    chosen = others[part * len(others) // PARTS : (part + 1) * len(others) // PARTS]
    for name, message in refusals(chosen).items():
        assert re.search("does not support|at most 6 axes", message), name


@long
def test_float16_attention_is_no_further_from_the_exact_result_than_onnxs_own(cases):
    whole, expanded = (case for case in cases if ROUNDED_AT_EACH_STEP.fullmatch(case.name))
    inputs, (expected,) = map(arrays, whole.data_sets[0])
    (node,) = whole.model.graph.node
    wide = {name: x.astype(float) for name, x in zip(node.input, inputs, strict=True)}
    (exact,) = ReferenceEvaluator(whole.model).run(None, wide)
    for case in (whole, expanded):
        (y,) = Backend.prepare(case.model).run(inputs)
        assert np.linalg.norm(y - exact) <= np.linalg.norm(expected - exact)


def test_every_operator_has_cases(cases):
    assert OPERATORS.keys() <= {node.op_type for case in cases for node in case.model.graph.node}


def test_a_wrong_value_is_noticed(cases, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Relu", OPERATORS["Identity"])
    with pytest.raises(AssertionError, match="test_relu"):
        refusals(case for case in cases if case.name == "test_relu")


def test_the_rest_of_the_interface(cases):
    x, node = np.float32([[-1, 2, 3], [4, -5, 6]]), onnx.helper.make_node("Relu", ["x.1"], ["y"])
    assert Backend.run_node(node, [x], opset_version=9)["y"].tolist() == [[0, 2, 3], [4, 0, 6]]
    models = {case.name: case.model for case in cases}
    assert Backend.is_compatible(models["test_relu"])
    assert not Backend.is_compatible(models["test_lstm_defaults"])
    assert not Backend.is_compatible(models["test_relu"], "CUDA")
