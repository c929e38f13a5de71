"""What editors, type checkers and `help` see of the convolution functions.

Each function's overloads are a protocol, which serves the awaited and the blocking form alike:
`Host` is what a call on host arrays gives, `Device` one with a device array, and `Other` the rest.
Nothing here wraps a function, so a call costs no more for it.
"""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Generic, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, cast, overload

from pyopencl.array import Array

from graphconv.api.arrays import ArrayLike, HostLike
from graphconv.api.planning import PlanOptions
from graphconv.api.runtime import Runtime
from graphconv.problem.options import Activation, Layout, Padding, PerAxis

T = TypeVar("T")
Host = TypeVar("Host", covariant=True)
Device = TypeVar("Device", covariant=True)
Other = TypeVar("Other", covariant=True)

Awaited: TypeAlias = Coroutine[Any, Any, T]
Gradients: TypeAlias = tuple[T, T, T]


class Options(PlanOptions, total=False):
    """The keywords that the convolution functions share, for `**options`."""

    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    transposed: bool
    output_padding: PerAxis
    layout: Layout


class CallOptions(Options, total=False):
    out: Any


class BiasOptions(TypedDict, total=False):
    layout: Layout
    runtime: Runtime | None


class BiasCallOptions(BiasOptions, total=False):
    out: Any


class Forward(Protocol[Host, Device, Other]):
    @overload
    def __call__(
        self,
        x: HostLike,
        w: HostLike,
        bias: HostLike | None = None,
        *,
        activation: Activation | None = None,
        **options: Unpack[Options],
    ) -> Host: ...
    @overload
    def __call__(
        self,
        x: Array,
        w: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        activation: Activation | None = None,
        **options: Unpack[Options],
    ) -> Device: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        w: Array,
        bias: ArrayLike | None = None,
        *,
        activation: Activation | None = None,
        **options: Unpack[Options],
    ) -> Device: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        w: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        activation: Activation | None = None,
        **options: Unpack[CallOptions],
    ) -> Other: ...


class BackwardData(Protocol[Host, Device, Other]):
    @overload
    def __call__(
        self, dy: HostLike, w: HostLike, input_shape: Sequence[int], **options: Unpack[Options]
    ) -> Host: ...
    @overload
    def __call__(
        self, dy: Array, w: ArrayLike, input_shape: Sequence[int], **options: Unpack[Options]
    ) -> Device: ...
    @overload
    def __call__(
        self, dy: ArrayLike, w: Array, input_shape: Sequence[int], **options: Unpack[Options]
    ) -> Device: ...
    @overload
    def __call__(
        self,
        dy: ArrayLike,
        w: ArrayLike,
        input_shape: Sequence[int],
        **options: Unpack[CallOptions],
    ) -> Other: ...


class BackwardWeights(Protocol[Host, Device, Other]):
    @overload
    def __call__(
        self, x: HostLike, dy: HostLike, weight_shape: Sequence[int], **options: Unpack[Options]
    ) -> Host: ...
    @overload
    def __call__(
        self, x: Array, dy: ArrayLike, weight_shape: Sequence[int], **options: Unpack[Options]
    ) -> Device: ...
    @overload
    def __call__(
        self, x: ArrayLike, dy: Array, weight_shape: Sequence[int], **options: Unpack[Options]
    ) -> Device: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        dy: ArrayLike,
        weight_shape: Sequence[int],
        **options: Unpack[CallOptions],
    ) -> Other: ...


class BackwardBias(Protocol[Host, Device, Other]):
    @overload
    def __call__(self, dy: HostLike, **options: Unpack[BiasOptions]) -> Host: ...
    @overload
    def __call__(self, dy: Array, **options: Unpack[BiasOptions]) -> Device: ...
    @overload
    def __call__(self, dy: ArrayLike, **options: Unpack[BiasCallOptions]) -> Other: ...


class Backward(Protocol[Host, Device, Other]):
    @overload
    def __call__(
        self,
        x: HostLike,
        w: HostLike,
        dy: HostLike,
        *,
        needs: Sequence[bool] = ...,
        **options: Unpack[Options],
    ) -> Host: ...
    @overload
    def __call__(
        self,
        x: Array,
        w: ArrayLike,
        dy: ArrayLike,
        *,
        needs: Sequence[bool] = ...,
        **options: Unpack[Options],
    ) -> Device: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        w: Array,
        dy: ArrayLike,
        *,
        needs: Sequence[bool] = ...,
        **options: Unpack[Options],
    ) -> Device: ...
    @overload
    def __call__(
        self,
        x: ArrayLike,
        w: ArrayLike,
        dy: ArrayLike,
        *,
        needs: Sequence[bool] = ...,
        **options: Unpack[CallOptions],
    ) -> Other: ...


class TypedAs(Generic[T]):
    """`@TypedAs[T]()` gives a function the type `T`, and leaves it as it is."""

    def __call__(self, function: Callable[..., object]) -> T:
        return cast(T, function)
