"""The blocking forms of graphconv's coroutine functions. They work inside a running loop too."""

from typing import Any as _Any

from pyopencl.array import Array as _Device

from graphconv.api import convolutions as _convolutions
from graphconv.api import current as _current
from graphconv.api import signatures as _types
from graphconv.api.blocking import BlockingPlan, plan
from graphconv.api.blocking import blocking as _blocking
from graphconv.api.signatures import Gradients as _Gradients
from graphconv.api.signatures import TypedAs as _TypedAs
from graphconv.scheduler.run.memory.host_copy import HostArray as _Host
from graphconv.scheduler.run.streams import stream
from graphconv.tuning import finding as _finding

forward = _TypedAs[_types.Forward[_Host, _Device, _Any]]()(_blocking(_convolutions.forward))
backward_data = _TypedAs[_types.BackwardData[_Host, _Device, _Any]]()(
    _blocking(_convolutions.backward_data)
)
backward_weights = _TypedAs[_types.BackwardWeights[_Host, _Device, _Any]]()(
    _blocking(_convolutions.backward_weights)
)
backward_bias = _TypedAs[_types.BackwardBias[_Host, _Device, _Any]]()(
    _blocking(_convolutions.backward_bias)
)
backward = _TypedAs[_types.Backward[_Gradients[_Host], _Gradients[_Device], _Gradients[_Any]]]()(
    _blocking(_convolutions.backward)
)
find = _TypedAs[_finding.BlockingFind]()(_blocking(_finding.find))
to_device = _blocking(_current.to_device)
to_host = _blocking(_current.to_host)

__all__ = [
    "BlockingPlan",
    "backward",
    "backward_bias",
    "backward_data",
    "backward_weights",
    "find",
    "forward",
    "plan",
    "stream",
    "to_device",
    "to_host",
]
