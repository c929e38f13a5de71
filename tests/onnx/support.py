"""Small models in ONNX's text form, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnxruntime

onnxruntime.set_default_logger_severity(4)


def model_of(text, opset=20, **weights):
    """`text` is a graph, after its name. It may use the domain "local"."""
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in weights.items())
    return model


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def judge(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    is_proto = isinstance(source, onnx.ModelProto)
    return onnxruntime.InferenceSession(source.SerializeToString() if is_proto else source, options)


def assert_agrees(model, session, *inputs, limit=1e-4):
    """To `limit` of each output's largest value."""
    results = model.blocking(*inputs)
    assert [*results] == [output.name for output in session.get_outputs()]
    expected = session.run(None, dict(zip(model.inputs, inputs, strict=True)))
    for got, wanted in zip(results.values(), expected, strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        error = np.abs(got.astype(float) - wanted).max(initial=0)
        assert error <= limit * np.abs(wanted).max(initial=0)
