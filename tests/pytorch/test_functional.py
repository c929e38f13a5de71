"""graphconv.torch's functions against PyTorch's own."""

import itertools
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional

import graphconv
import graphconv.torch
from graphconv import sync

CASES = [
    ("conv1d", (2, 4, 7), (2, 2, 2), {"padding": "same", "groups": 2, "dilation": (3,)}),
    ("conv2d", (2, 2, 5, 4), (3, 2, 3, 2), {"stride": (2, 1), "padding": [1]}),
    ("conv3d", (1, 2, 3, 4, 3), (2, 2, 2, 2, 2), {"padding": "valid", "stride": (1, 2, 1)}),
    ("conv_transpose1d", (4, 3), (4, 1, 3), {"stride": 2, "groups": 2, "dilation": 2}),
    (
        "conv_transpose2d",
        (2, 2, 3, 2),
        (2, 3, 2, 3),
        {"stride": 2, "padding": (0, 1), "output_padding": (1, 0)},
    ),
    ("conv_transpose3d", (1, 2, 2, 2, 2), (2, 2, 1, 2, 2), {"stride": (2, 1, 1)}),
]
each_case = pytest.mark.parametrize(("name", "x", "w", "options"), CASES, ids=[c[0] for c in CASES])
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


def integers(shape, dtype=torch.float32, memory_format=torch.contiguous_format):
    values = torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.to(dtype, memory_format=memory_format).requires_grad_()


def operands(name, x, w, options, dtype):
    channels = w[1] * options.get("groups", 1) if "transpose" in name else w[0]
    return [integers(shape, dtype) for shape in (x, w, (channels,))]


def both_ways(name, tensors, **options):
    """y and its gradients, which must equal PyTorch's on small integers."""
    results = []
    for module in (graphconv.torch, functional):
        y = getattr(module, name)(*tensors, **options)
        dy = torch.empty_like(y).copy_(integers(y.shape).detach())
        results.append((y, *torch.autograd.grad(y, [t for t in tensors if t.requires_grad], dy)))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    return results


@each_case
def test_results_and_gradients_equal_pytorchs(name, x, w, options):
    both_ways(name, operands(name, x, w, options, torch.float64), **options)


@each_case
def test_first_and_second_derivatives_match_finite_differences(name, x, w, options):
    tensors = operands(name, x, w, options, torch.float64)

    def function(*tensors):
        return getattr(graphconv.torch, name)(*tensors, **options)

    assert gradcheck(function, tensors)
    assert gradgradcheck(function, tensors)


@pytest.mark.parametrize("frozen", [(0,), (1,), (2,), (0, 1), (1, 2)])
def test_a_third_derivative_with_some_operands_frozen(frozen):
    name, x, w, options = CASES[1]
    results = []
    for module in (graphconv.torch, functional):
        tensors = operands(name, x, w, options, torch.float64)
        for index in frozen:
            tensors[index].requires_grad_(False)
        free = [tensor for tensor in tensors if tensor.requires_grad]
        found = [module.conv2d(*tensors, **options)]
        for _ in range(3):
            penalty = sum(tensor.square().sum() for tensor in found)
            found = torch.autograd.grad(penalty, free, create_graph=True)
        results.append(found)
    torch.testing.assert_close(*results, rtol=1e-12, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_float_type_and_results_that_may_be_changed_in_place(dtype):
    x, w = (integers(shape, dtype, torch.channels_last) for shape in ((2, 4, 5, 5), (4, 4, 3, 3)))
    both_ways("conv2d", (x, w), padding=1)
    gradients = [
        torch.autograd.grad(module.conv2d(x, w, padding=1).relu_().sum(), (x, w))
        for module in (graphconv.torch, functional)
    ]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("last", ["", "x", "w", "xw"])
@pytest.mark.parametrize("w_shape", [(4, 4, 3, 3), (4, 4, 1, 1), (4, 1, 3, 3)])
def test_memory_formats_follow_pytorch_and_gradients_follow_their_tensors(w_shape, last):
    formats = {n: torch.channels_last if n in last else torch.contiguous_format for n in "xw"}
    x = integers((2, w_shape[1], 5, 5), memory_format=formats["x"])
    w = integers(w_shape, memory_format=formats["w"])
    (y, dx, dw), (expected, *_) = both_ways("conv2d", (x, w))
    assert (y.stride(), dx.stride(), dw.stride()) == (expected.stride(), x.stride(), w.stride())


def in_every_order(shape, dtype):
    values = integers(shape, dtype).detach()
    for order in itertools.permutations(range(len(shape))):
        yield torch.empty_permuted(shape, order, dtype=dtype).copy_(values)


@pytest.mark.parametrize(
    ("name", "x", "w", "dtype"),
    [
        ("conv2d", (2, 4, 5, 5), (4, 4, 3, 3), torch.float32),
        ("conv2d", (4, 5, 5), (4, 4, 3, 3), torch.float32),
        ("conv2d", (2, 1, 6, 1), (4, 1, 3, 1), torch.float32),
        ("conv2d", (1, 4, 5, 5), (4, 4, 1, 1), torch.float32),
        ("conv_transpose2d", (2, 1, 1, 1), (1, 4, 2, 2), torch.float32),
        ("conv1d", (2, 4, 7), (2, 4, 2), torch.float64),
        ("conv_transpose1d", (2, 4, 7), (4, 2, 2), torch.float32),
        ("conv_transpose1d", (2, 4, 7), (4, 2, 2), torch.float64),
        ("conv3d", (2, 2, 3, 3, 3), (2, 2, 2, 2, 2), torch.float64),
    ],
    ids=str,
)
def test_results_have_pytorchs_strides_for_every_order_of_axes(name, x, w, dtype):
    def steps(y):  # the stride of an axis of one cell means nothing
        return [stride for stride, size in zip(y.stride(), y.shape, strict=True) if size > 1]

    inputs, weights = list(in_every_order(x, dtype)), list(in_every_order(w, dtype))
    inputs += [tensor.repeat_interleave(2, -1)[..., ::2] for tensor in inputs[:1]]
    for pair in [(x, weights[0]) for x in inputs] + [(inputs[0], w) for w in weights]:
        y, expected = (getattr(module, name)(*pair) for module in (graphconv.torch, functional))
        assert steps(y) == steps(expected), [tensor.stride() for tensor in pair]
        assert torch.equal(y, expected)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_errors_give_the_shapes_that_the_caller_passed(memory_format):
    x, w = (integers(s, memory_format=memory_format) for s in ((2, 6, 5, 7), (4, 2, 3, 3)))
    conv2d, transposed = graphconv.torch.conv2d, graphconv.torch.conv_transpose2d
    for call, message in (
        (lambda: conv2d(x, w), r"\(2, 6, 5, 7\) has 6 channels.*\(4, 2, 3, 3\).*takes 2"),
        (lambda: conv2d(x[0], w), r"shape \(6, 5, 7\) has 6 channels"),
        (lambda: transposed(x, w), r"\(2, 6, 5, 7\) has 6 channels.*takes 4"),
        (lambda: conv2d(x, w, groups=3), r"4 filters of weight of shape \(4, 2, 3, 3\)"),
        (lambda: conv2d(x[:, :2, :0], w), r"\(2, 2, 0, 7\)"),
    ):
        with pytest.raises(graphconv.ProblemError, match=message) as refusal:
            call()
        assert "NHWC" not in str(refusal.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tensors_and_arrays_share_their_memory(dtype):
    x, w = (integers(shape, dtype, torch.channels_last) for shape in ((2, 4, 5, 5), (4, 4, 3, 3)))
    seen, forward = [], sync.forward

    def spy(*arrays, **options):
        seen.extend([*arrays[:2], forward(*arrays, **options)])
        return seen[-1]

    with mock.patch.object(sync, "forward", spy):
        y = graphconv.torch.conv2d(x, w, padding=1)
    assert [array.ctypes.data for array in seen] == [tensor.data_ptr() for tensor in (x, w, y)]
    assert all(array.flags.c_contiguous for array in seen), "or the runtime would copy them"


def test_sliced_expanded_and_empty_inputs():
    w = integers((4, 4, 3, 3))
    both_ways("conv2d", (integers((2, 8, 5, 11))[:, ::2, :, 1::2], w))
    both_ways("conv2d", (integers((1, 1, 5, 5)).expand(2, 4, 5, 5), w))
    both_ways("conv2d", (integers((0, 4, 5, 5)), w))


def test_autocast_lowers_the_type_and_gradients_keep_theirs():
    x, w = (integers(s, memory_format=torch.channels_last) for s in ((2, 4, 5, 5), (4, 4, 3, 3)))
    with torch.autocast("cpu", torch.bfloat16):
        (y, _, dw), _ = both_ways("conv2d", (x, w), padding=1)
    assert (y.dtype, dw.dtype) == (torch.bfloat16, torch.float32)


def test_torch_func_and_torch_compile():
    x, w = integers((2, 4, 5, 5)), integers((4, 4, 3, 3))

    def loss(w):
        return graphconv.torch.conv2d(x, w).square().sum()

    (expected,) = torch.autograd.grad(functional.conv2d(x, w).square().sum(), w)
    assert torch.equal(torch.func.grad(loss)(w), expected)
    assert torch.equal(*torch.autograd.grad(torch.compile(loss, backend="eager")(w), w), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"input": np.ones((1, 2, 5, 5), "f")}, "input is a ndarray"),
        ({"input": torch.ones(1, 2, 5, 5, device="meta")}, "on meta"),
        ({"input": torch.ones(1, 2, 5, 5).to_sparse()}, "sparse"),
        ({"input": torch.ones(1, 2, 5, 5, dtype=torch.int8)}, "torch.int8"),
        ({"input": torch.ones(5, 5)}, "3 or 4 dimensions"),
        ({"input": torch.ones(1, 3, 5, 5)}, "3 channels"),
        ({"weight": torch.ones(2, 2, 3)}, "4 dimensions"),
        ({"bias": torch.ones(2).double()}, r"\.to\(torch.float32\)"),
        ({"bias": torch.ones(3)}, "bias"),
        ({"padding": (1, 1, 1)}, "padding"),
        ({"stride": 0}, "stride"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    arguments = {"input": torch.ones(1, 2, 5, 5), "weight": torch.ones(2, 2, 3, 3)}
    with pytest.raises(graphconv.ProblemError, match=message):
        graphconv.torch.conv2d(**arguments | changes)


def test_without_pytorch_only_this_module_fails_and_says_what_to_install():
    source = "import sys; sys.modules['torch'] = None; import graphconv; import graphconv.torch"
    run = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert run.stderr.splitlines()[-1].endswith("is not installed; run: pip install torch")
