"""Blocking twins of graphconv's coroutine functions. They work inside a running loop too."""

from graphconv.api import convolutions as _convolutions
from graphconv.api import current as _current
from graphconv.api.blocking import BlockingPlan, plan
from graphconv.api.blocking import blocking as _blocking
from graphconv.scheduler.run.streams import stream
from graphconv.tuning import finding as _finding

forward = _blocking(_convolutions.forward)
backward_data = _blocking(_convolutions.backward_data)
backward_weights = _blocking(_convolutions.backward_weights)
backward_bias = _blocking(_convolutions.backward_bias)
backward = _blocking(_convolutions.backward)
find = _blocking(_finding.find)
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
