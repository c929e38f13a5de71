"""Convolution for any OpenCL device, awaited from Python."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from graphconv import sync
from graphconv.api.convolutions import (
    backward,
    backward_bias,
    backward_data,
    backward_weights,
    forward,
)
from graphconv.api.current import set_default_runtime, to_device, to_host
from graphconv.api.debugging.comparison import Comparison
from graphconv.api.debugging.report import BadValue, DebugReport
from graphconv.api.graphs.graph import Graph
from graphconv.api.graphs.model import Model
from graphconv.api.planning import plan
from graphconv.api.plans import Plan
from graphconv.api.profiling import Profile, profile
from graphconv.api.runtime import Runtime, RuntimeStats
from graphconv.api.signatures import Options
from graphconv.errors import DeviceError, Error, ProblemError, SolverError, WorkspaceError
from graphconv.graph.planned import PlannedOperation, PlannedOperations
from graphconv.graph.tensor import GraphTensor
from graphconv.problem.options import Activation, Allow, Layout
from graphconv.problem.problem import Problem
from graphconv.scheduler.device.choice import devices
from graphconv.scheduler.plan.ranking import LayerTime
from graphconv.scheduler.plan.schedule import Buffer
from graphconv.scheduler.plan.timeline import NodeTime
from graphconv.scheduler.run.streams import stream
from graphconv.selection.solution import Solution
from graphconv.selection.tables import Explanation, Solutions
from graphconv.tuning.finding import find
from graphconv.tuning.ranking import explain, solutions

__all__ = [
    "Activation",
    "Allow",
    "BadValue",
    "Buffer",
    "Comparison",
    "DebugReport",
    "DeviceError",
    "Error",
    "Explanation",
    "Graph",
    "GraphTensor",
    "LayerTime",
    "Layout",
    "Model",
    "NodeTime",
    "Options",
    "Plan",
    "PlannedOperation",
    "PlannedOperations",
    "Problem",
    "ProblemError",
    "Profile",
    "Runtime",
    "RuntimeStats",
    "Solution",
    "Solutions",
    "SolverError",
    "WorkspaceError",
    "backward",
    "backward_bias",
    "backward_data",
    "backward_weights",
    "devices",
    "explain",
    "find",
    "forward",
    "plan",
    "profile",
    "set_default_runtime",
    "solutions",
    "stream",
    "sync",
    "to_device",
    "to_host",
]

if _TYPE_CHECKING:
    from graphconv import onnx as onnx
else:

    def __getattr__(name: str) -> object:
        """`graphconv.onnx` needs an extra and is slow to import, so it waits for its first use."""
        if name == "onnx":
            return _import_module("graphconv.onnx")
        raise AttributeError(f"module 'graphconv' has no attribute {name!r}")
