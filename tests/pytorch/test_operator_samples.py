"""PyTorch's own samples of its operators, through the back end: values and gradients."""

import warnings
from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.pytorch.compiling import compiled
from tests.support.markers import IS_LONG, long

FUNCTIONAL = """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d avg_pool1d avg_pool2d avg_pool3d max_pool1d max_pool2d
    max_pool3d interpolate.nearest interpolate.nearest-exact interpolate.linear interpolate.bilinear
    interpolate.trilinear interpolate.bicubic interpolate.area pad.constant pad.reflect
    pad.replicate pad.replicate_negative pad.circular batch_norm instance_norm layer_norm group_norm
    rms_norm normalize conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    linear relu relu6 hardtanh leaky_relu hardsigmoid hardswish silu gelu elu selu celu softplus
    mish glu prelu threshold logsigmoid softsign binary_cross_entropy mse_loss l1_loss huber_loss
    binary_cross_entropy_with_logits smooth_l1_loss soft_margin_loss nll_loss cross_entropy kl_div
    pixel_shuffle pixel_unshuffle channel_shuffle dropout dropout2d"""
OTHERS = """abs sign sgn neg reciprocal sqrt rsqrt square floor ceil trunc round exp expm1 log log2
    log10 log1p erf sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh sigmoid add sub rsub
    mul div.no_rounding_mode div.trunc_rounding div.floor_rounding floor_divide fmod remainder pow
    maximum minimum clamp clamp_min clamp_max lt le gt ge eq ne logical_not logical_and logical_or
    logical_xor isnan isinf where masked_fill addcmul addcdiv lerp nan_to_num xlogy clone double
    zeros_like ones_like full_like new_zeros new_ones new_full fill sum mean amax amin argmax argmin
    max.reduction_with_dim max.reduction_no_dim min.reduction_with_dim min.reduction_no_dim any all
    var var_mean std logsumexp softmax log_softmax mm bmm mv dot vdot addmm addmv baddbmm matmul
    view reshape squeeze unsqueeze expand t permute transpose slice select narrow flip roll tril
    triu split split_with_sizes chunk unbind cat stack repeat slice_scatter select_scatter isposinf
    isneginf"""
PARTLY = "nn.functional.embedding index_select gather scatter scatter_add prod linalg.vector_norm"
"""Some of their forms or gradients are left to PyTorch."""
NAMES = [
    *(f"nn.functional.{name}" for name in FUNCTIONAL.split()),
    *OTHERS.split(),
    *PARTLY.split(),
]
USUAL = "adaptive_avg_pool2d max_pool2d interpolate.nearest pad.reflect layer_norm group_norm"
SAMPLES = 12 if IS_LONG else 1


@cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db  # which takes seconds

    return {operator.full_name: operator for operator in op_db}


def chosen_samples(operator, count):
    """Spread evenly, since neighbours are alike and each compiles its own kernels."""
    samples = list(operator.sample_inputs("cpu", torch.float32, operator.supports_autograd))
    return [
        samples[i]
        for i in sorted({len(samples) * (2 * k + 1) // (2 * count) for k in range(count)})
    ]


def outcome(function, sample, dtype=torch.float32):
    torch.manual_seed(0)
    arguments = tree_map_only(
        torch.Tensor,
        lambda t: (
            t.detach()
            .to(dtype if t.dtype == torch.float32 else t.dtype, copy=True)
            .requires_grad_(t.requires_grad)
        ),
        (sample.input, sample.args, sample.kwargs),
    )
    results = tree_leaves(function(arguments[0], *arguments[1], **arguments[2]))
    tensors = [t for t in tree_leaves(arguments) if isinstance(t, torch.Tensor)]
    sources, ends = ([t for t in each if t.requires_grad] for each in (tensors, results))
    changes = [torch.randn(end.shape).to(end.dtype) for end in ends]
    gradients = ends and torch.autograd.grad(ends, sources, changes, materialize_grads=True)
    return results, gradients, tensors


def check(name, sample):
    operator = operators()[name]
    function = getattr(torch.nn.functional, name[14:]) if "dropout" in name else operator.op
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        wanted = outcome(function, sample)
        if name.endswith("_norm"):  # where PyTorch's own float32 strays further than ours may
            exact = outcome(function, sample, torch.float64)
            wanted = tree_map(lambda value, like: value.to(like.dtype), exact, wanted)
        leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
        is_plain = all(t.numel() and t.dim() for t in leaves if isinstance(t, torch.Tensor))
        if is_plain and name not in PARTLY.split():
            warnings.filterwarnings("error", "graphconv leaves")
        got = outcome(compiled(lambda *a, **k: function(*a, **k), dynamic=False), sample)
    for ours, theirs in zip(tree_leaves(got), tree_leaves(wanted), strict=True):
        sizes = theirs.detach().double().nan_to_num(0, 0, 0).abs()
        scale = max(float(sizes.max()) if sizes.numel() else 0, 1)
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5 * scale, equal_nan=True)


@pytest.mark.parametrize(
    "name", [n if n[14:] in USUAL.split() else pytest.param(n, marks=long) for n in NAMES]
)
def test_samples_give_pytorchs_values_and_gradients(name):
    for sample in chosen_samples(operators()[name], SAMPLES):
        check(name, sample)
