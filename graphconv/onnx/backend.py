"""ONNX's standard interface to a runtime."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from graphconv.errors import ProblemError
from graphconv.onnx.model import OnnxModel, load


class PreparedModel(base.BackendRep):
    def __init__(self, model: OnnxModel) -> None:
        self.model = model

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """On a list, a dict or a single array. The outputs can be indexed by name too."""
        if isinstance(inputs, Mapping):
            inputs = [*self.model._named((), inputs).values()]
        results = self.model.blocking(*(inputs if isinstance(inputs, Sequence) else [inputs]))
        names = self.model.outputs
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))


class Backend(base.Backend):
    """ONNX knows no OpenCL device. "CPU", where the arrays are, stands for the runtime's."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except ProblemError:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """The keywords are those of `load`. ONNX's test runner adds its tolerances."""
        if not cls.supports_device(device):
            raise ProblemError(f"device is {device!r}; use 'CPU', and choose a device by runtime=")
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(load(model, **options))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        helper, names = onnx.helper, [name for name in node.input if name]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        arrays = {name: np.asarray(value) for name, value in given.items()}
        typed = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid("", kwargs.pop("opset_version", onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, typed, outputs)
        return cls.run_model(
            helper.make_model(graph, opset_imports=[opset]), arrays, device, **kwargs
        )
