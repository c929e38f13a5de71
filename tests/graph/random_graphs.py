"""Seeded graphs of every operation, type and layout, with their results from NumPy and PyTorch."""

import math

import ml_dtypes
import numpy as np
import torch
from torch.nn import functional

import graphconv
from graphconv.problem.reference import reference, reference_bias_gradient

FLOATS = [np.dtype(t) for t in ("float32", "float16", ml_dtypes.bfloat16, "float64")]
INTEGERS = [np.dtype(t) for t in ("int8", "int32", "uint8", "int64")]
NEGATE = "kernel void negate(global const float *x, global float *y) { y[I] = 0 - x[I]; }"
MOST_CELLS = 6000

EXACT_BINARY = ["add", "add", "subtract", "multiply", "maximum", "minimum"]
ROUNDED = {
    "exp": lambda x: x.exp(),
    "erf": torch.erf,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "hard_sigmoid": functional.hardsigmoid,
    "hard_swish": functional.hardswish,
}


def is_float(dtype):
    return dtype in FLOATS


def wide(array):
    return array.astype(np.float64) if is_float(array.dtype) else array


def by_torch(function, *arrays):
    return function(*(torch.tensor(np.array(array, np.float64)) for array in arrays)).numpy()


class RandomGraph:
    """Only small multiples of 1/4 are worked on further, so that every sum is exact.

    `exact` and `rounded` have the outputs' values, in float64 for the floats.
    """

    def __init__(self, seed, steps=20, dtype=None):
        self.rng, self.graph = np.random.default_rng(seed), graphconv.Graph()
        self.inputs, self.values, self.usable, self.inexact = {}, {}, [], []
        dtype = np.dtype(dtype) if dtype else self.pick([*FLOATS[:3], *FLOATS, *INTEGERS[:2]])
        first = self.pick([(2, 16, 6, 6), (2, 6, 6, 16), (1, 8, 5, 4), (2, 4, 9), (1, 4, 3, 2, 4)])
        self.leaf(first, dtype, constant=False, is_usable=True)
        self.is_last = first[1] == 6
        by_weight = [self.forward] * 6 + [self.binary] * 5 + [self.unary, self.affine] * 3
        by_weight += [self.transpose, self.reshape, self.slice, self.concat, self.matmul] * 2
        by_weight += [self.gradients, self.pool, self.resize, self.pad, self.split, self.take]
        by_weight += [self.reduce, self.broadcast, self.where, self.cast, self.kernel]
        by_weight += [self.batch_norm, self.function, self.rows, self.repeat]
        for _ in range(steps):
            recent = min(self.rng.geometric(0.7), len(self.usable))
            self.pick(by_weight)(self.usable[-recent])
        tensors = [tensor for tensor in self.values if tensor not in self.inexact]
        chosen = [*self.usable[-2:], tensors[-1], *(self.pick(tensors) for _ in range(2))]
        self.exact = {f"y{i}": self.output(f"y{i}", t) for i, t in enumerate(chosen)}
        self.rounded = {f"z{i}": self.output(f"z{i}", t) for i, t in enumerate(self.inexact[-2:])}

    def check(self, results):
        assert list(results) == [*self.exact, *self.rounded]
        for name, (dtype, expected) in (self.exact | self.rounded).items():
            got = results[name]
            assert (got.shape, got.dtype) == (expected.shape, dtype), name
            if name in self.exact:
                np.testing.assert_array_equal(wide(got), expected, name)
            else:
                bound = 8 * float(ml_dtypes.finfo(dtype).eps)
                np.testing.assert_allclose(wide(got), expected, bound, bound, err_msg=name)

    def output(self, name, tensor):
        self.graph.output(name, tensor)
        return tensor.dtype, self.values[tensor]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability):
        return self.rng.random() < probability

    def note(self, tensor, value, *, is_usable=True, is_exact=True):
        """Results that their type cannot hold exactly are checked to its rounding."""
        value = np.asarray(value)
        assert tensor.shape == value.shape, tensor
        if not is_float(tensor.dtype):
            value = value.astype(tensor.dtype)
        elif not np.abs(value).max(initial=0) < 60000:
            return tensor
        elif not is_exact or (wide(value.astype(tensor.dtype)) != value).any():
            self.values[tensor] = value
            self.inexact.append(tensor)
            return tensor
        self.values[tensor] = value = wide(value.astype(tensor.dtype))
        small = (
            not is_float(tensor.dtype) or (np.abs(value) <= 32).all() & (4 * value % 1 == 0).all()
        )
        if is_usable and small and 0 < value.size <= MOST_CELLS and tensor.dtype != bool:
            self.usable.append(tensor)
        return tensor

    def given(self, array, constant=None, is_usable=False):
        if self.chance(0.7) if constant is None else constant:
            return self.note(self.graph.constant(array), wide(array), is_usable=is_usable)
        name = f"x{len(self.inputs)}"
        self.inputs[name] = array
        return self.note(
            self.graph.input(name, array.shape, array.dtype), wide(array), is_usable=is_usable
        )

    def leaf(self, shape, dtype, density=1.0, **options):
        most = 100 if dtype == np.int8 and density == 1 else 2  # so that int8 wraps
        array = self.rng.integers(-most, most + 1, shape) * (self.rng.random(shape) < density)
        return self.given(np.asarray(array).astype(dtype), **options)

    def partner(self, shape, dtype):
        if self.chance(0.05):
            return self.note(self.graph.full(shape, 2, dtype), np.full(shape, 2), is_usable=False)
        alike = [t for t in self.usable if (t.shape, t.dtype) == (shape, dtype)]
        return self.pick(alike) if alike and self.chance(0.8) else self.leaf(shape, dtype)

    def apply(self, method, meaning, *operands, is_exact=True, **options):
        arrays = (self.values[v] if isinstance(v, graphconv.GraphTensor) else v for v in operands)
        tensor = getattr(self.graph, method)(*operands, **options)
        return self.note(tensor, meaning(*arrays), is_exact=is_exact)

    def image(self, x):
        """Its layout, and functions that bring an array's channels first and back. Or None."""
        if not 3 <= x.ndim <= 5:
            return None
        if self.chance(0.85) == self.is_last:
            return "NHWC", lambda a: np.moveaxis(a, -1, 1), lambda a: np.moveaxis(a, 1, -1)
        return "NCHW", lambda a: a, lambda a: a

    def geometry(self, x):
        if not (image := self.image(x)) or x.dtype not in [*FLOATS, np.int8]:
            return None
        channels, taps = image[1](self.values[x]).shape[1], self.pick([1, 1, 3])
        groups = self.pick([g for g in (1, 1, 1, 2, channels) if channels % g == 0])
        features, transposed = groups * self.pick([1, 1, 2]), self.chance(0.15)
        features = features if groups == channels > 1 else self.pick([16, 16, 8, 6])
        sides = (channels, features // groups) if transposed else (features, channels // groups)
        shape, w_layout = (*sides, *[taps] * (x.ndim - 2)), self.pick(["NCHW", image[0]])
        shape = shape if w_layout == "NCHW" else (shape[0], *shape[2:], shape[1])
        w = self.leaf(shape, x.dtype, min(2.5 * features / math.prod(shape), 0.9))
        options = {"padding": taps // 2, "stride": self.pick([1, 1, 1, 2]), "groups": groups}
        return w, options | {"transposed": transposed, "layout": (image[0], w_layout, image[0])}

    def forward(self, x):
        if not (found := self.geometry(x)):
            return
        w, options = found
        bare = graphconv.Problem("forward", x.shape, w.shape, x.dtype, bias=True, **options)
        operands = [x, w, *([self.leaf(*bare.operands["bias"])] if self.chance(0.4) else [])]
        options["activation"] = self.pick([None, None, None, "relu"])
        problem = graphconv.Problem(
            "forward", x.shape, w.shape, x.dtype, bias=len(operands) > 2, **options
        )
        solver = self.pick([None, None, None, "implicit_gemm_nhwc"])
        y = self.graph.forward(*operands, solver=solver, **options)
        self.note(y, reference(problem, *map(self.values.get, operands)))

    def gradients(self, x):
        if not is_float(x.dtype) or not (found := self.geometry(x)):
            return
        w, options = found
        data, weights = (
            graphconv.Problem(direction, x.shape, w.shape, x.dtype, **options)
            for direction in ("backward_data", "backward_weights")
        )
        dy, graph, value = self.partner(data.output_shape, x.dtype), self.graph, self.values
        dw = graph.backward_weights(x, dy, w.shape, **options)
        self.note(dw, reference(weights, value[x], value[dy]), is_usable=False)
        db = graph.backward_bias(dy, layout=data.layout)
        self.note(db, reference_bias_gradient(value[dy], data.layout[2]), is_usable=False)
        self.note(
            graph.backward_data(dy, w, x.shape, **options), reference(data, value[dy], value[w])
        )

    def matmul(self, a):
        if a.ndim == 0:
            return
        batch = self.pick([(), (), a.shape[:-2], a.shape[-3:-2], (1,)])
        terms, columns = a.shape[-1], self.pick([1, 3, 8, 16])
        b = self.leaf((*batch, terms, columns), a.dtype, min(2 / terms, 0.9))
        if self.chance(0.4):
            flipped = np.swapaxes(self.values[b], -1, -2).astype(a.dtype, order="C")
            axes = (*range(b.ndim - 2), b.ndim - 1, b.ndim - 2)
            b = self.note(
                self.graph.transpose(self.given(flipped), axes), self.values[b], is_usable=False
            )
        elif self.chance(0.2):
            b = self.leaf((terms,), a.dtype, 0.5)
        self.note(a @ b, self.values[a] @ self.values[b])

    def binary(self, a):
        some = tuple(size if self.chance(0.4) else 1 for size in a.shape)
        shape = self.pick([a.shape, a.shape, some, some[1:], a.shape[-1:]])
        b = self.pick([1, 2, 3]) if self.chance(0.2) else self.partner(shape, a.dtype)
        name = self.pick(EXACT_BINARY)
        self.apply(name, getattr(np, name), *(a, b)[:: self.pick([1, -1])])

    def affine(self, x):
        """What may fold into weights."""
        axis = self.pick([1, -1]) if x.ndim > 1 else 0
        shape = tuple(n if i == axis % x.ndim else 1 for i, n in enumerate(x.shape))
        cells = self.rng.choice([-2, -1, 1, 2], shape).astype(x.dtype)
        name = self.pick(["multiply", "multiply", "add", "subtract"])
        self.apply(name, getattr(np, name), x, self.given(cells, constant=True))

    def unary(self, x):
        self.pick(
            [
                lambda: self.apply("relu", lambda a: np.maximum(a, 0), x),
                lambda: self.apply("relu", lambda a: np.maximum(a, 0), x),
                lambda: self.apply("negative", np.negative, x),
                lambda: self.apply("abs", np.abs, x),
                lambda: self.apply("clip", np.clip, x, 0, 3),
                lambda: self.apply("power", np.power, x, 2),
                lambda: is_float(x.dtype) and self.apply("divide", np.divide, x, 2),
                lambda: self.apply("leaky_relu", lambda a, s: np.where(a < 0, a * s, a), x, 2),
                lambda: self.apply(
                    "relu_backward", lambda a, y: a * (y > 0), x, self.partner(x.shape, x.dtype)
                ),
            ]
        )()

    def repeat(self, x):
        """A common subexpression."""
        twice = [self.apply("add", np.add, x, 1) for _ in range(2)]
        if all(tensor in self.usable for tensor in twice):
            self.apply("subtract", np.subtract, self.apply("add", np.add, *twice), x)

    def where(self, x):
        test = self.pick(["less", "greater", "equal"])
        mask = self.apply(test, getattr(np, test), x, self.partner(x.shape, x.dtype))
        self.apply("where", np.where, mask, x, 1)

    def cast(self, x):
        dtype = self.pick(
            [*FLOATS[:3], *INTEGERS[:2]] if is_float(x.dtype) else [*INTEGERS, FLOATS[0]]
        )
        if np.abs(self.values[x].astype(np.float64)).max() < 2**20:
            self.apply("cast", lambda a, _: wide(a.astype(dtype)), x, dtype)

    def function(self, x):
        if is_float(x.dtype):
            name = self.pick([*ROUNDED, "log", "sqrt"])
            if name not in ROUNDED:
                x = self.apply("maximum", np.maximum, x, 0.25)
            meaning = ROUNDED.get(name) or getattr(torch, name)
            self.apply(name, lambda a: by_torch(meaning, a), x, is_exact=False)

    def rows(self, x):
        if not is_float(x.dtype) or not (image := self.image(x)):
            return
        (layout, first, back), axis = image, int(self.rng.integers(x.ndim))
        channels = first(self.values[x]).shape[1]
        groups, kind = (
            self.pick([g for g in (1, 2, channels) if channels % g == 0]),
            self.pick(["softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm"]),
        )

        def by_softmax(a, _):
            return by_torch(lambda t: getattr(t, kind)(axis), a)

        def by_rms(a):
            return a / np.sqrt((a * a).mean(axis, keepdims=True) + 1e-5)

        def normalised(a):
            return (a - a.mean(-1, keepdims=True)) / np.sqrt(a.var(-1, keepdims=True) + 1e-5)

        def by_layer(a, scale, bias):
            return np.moveaxis(normalised(np.moveaxis(a, axis, -1)) * scale + bias, -1, axis)

        def by_group(a, _, scale, bias):
            cells = normalised(first(a).reshape(len(a), groups, -1)).reshape(first(a).shape)
            return back(np.moveaxis(np.moveaxis(cells, 1, -1) * scale + bias, -1, 1))

        size = x.shape[axis] if kind == "layer_norm" else channels
        scale, bias = (self.leaf((size,), x.dtype) for _ in range(2))
        if kind.endswith("softmax"):
            self.apply(kind, by_softmax, x, axis, is_exact=False)
        elif kind == "rms_norm":
            self.apply(kind, by_rms, x, axis=(axis,), is_exact=False)
        elif kind == "layer_norm":
            self.apply("layer_norm", by_layer, x, scale, bias, axis=(axis,), is_exact=False)
        else:
            self.apply(
                "group_norm", by_group, x, groups, scale, bias, layout=layout, is_exact=False
            )

    def batch_norm(self, x):
        if not is_float(x.dtype) or not (image := self.image(x)):
            return
        layout, first, back = image
        shape = first(self.values[x]).shape[1:2]
        mean, scale, bias = (self.leaf(shape, x.dtype) for _ in range(3))
        variance = self.given(self.rng.choice([0, 0.75, 3.75], shape).astype(x.dtype))

        def meaning(a, mean, variance, scale, bias):
            cells = (np.moveaxis(first(a), 1, -1) - mean) / np.sqrt(variance + 0.25) * scale + bias
            return back(np.moveaxis(cells, -1, 1))

        self.apply("batch_norm", meaning, x, mean, variance, scale, bias, eps=0.25, layout=layout)

    def reduce(self, x):
        axes = tuple(axis for axis in range(x.ndim) if self.chance(0.4))
        name = self.pick(["sum", "sum", "prod", "max", "min", "mean", "argmax", "argmin"])
        keepdims = self.chance(0.7)
        if name.startswith("arg"):
            axes = axes[0] if axes else None
        elif name == "prod":  # of few cells, which float32 holds exactly
            axes = tuple(axis for axis in range(x.ndim) if x.shape[axis] <= 3)[-1:]
        if name != "mean" or is_float(x.dtype):
            meaning = getattr(np, name)
            options = {"keepdims": keepdims, "is_exact": name != "mean"}
            self.apply(
                name, lambda a, axes: meaning(a, axes, keepdims=keepdims), x, axes, **options
            )

    def transpose(self, x):
        rank = x.ndim
        usual = [(0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))] if rank > 1 else []
        self.apply(
            "transpose", np.transpose, x, self.pick([*usual, tuple(self.rng.permutation(rank))])
        )

    def reshape(self, x):
        shape, at = list(x.shape) or [1], self.rng.integers(max(x.ndim, 1))
        if len(shape) < 5 and self.chance(0.5):
            factor = self.pick([n for n in (1, 2, 2, 3, 4) if shape[at] % n == 0])
            shape[at : at + 1] = factor, shape[at] // factor
        else:
            shape[at : at + 2] = [-1]
        y = self.apply("reshape", np.reshape, x, shape)
        if y in self.usable and self.chance(0.3):
            self.pick([self.reduce, self.rows])(y)

    def slice(self, x):
        def entry(size):
            halves = [slice(size // 2, None), slice(None, max(size // 2, 1))]
            return self.pick(
                [*[slice(None)] * 8, *halves * 2, slice(None, None, 2), slice(None, None, -1), -1]
            )

        index = tuple(map(entry, x.shape))
        self.note(x[index], self.values[x][index])

    def split(self, x):
        if x.ndim > 1:
            axis = self.pick([0, 1, -1])
            cuts = 2 if x.shape[axis] % 2 == 0 else [1, 1]
            pieces = self.graph.split(x, cuts, axis)
            for pair in zip(pieces, np.split(self.values[x], cuts, axis), strict=True):
                self.note(*pair)
            if self.chance(0.5):
                pieces = [*pieces[self.pick([0, 0, 1]) :], x, *pieces[:: self.pick([1, -1])]]
                joined = np.concatenate([self.values[piece] for piece in pieces], axis)
                self.note(self.graph.concat(pieces, axis), joined)

    def concat(self, x):
        if x.ndim:
            axis = self.pick([1, 1, -1, -1, 0]) % x.ndim

            def rest(shape):
                return len(shape), shape[:axis], shape[axis + 1 :]

            alike = [t for t in self.usable if (rest(t.shape), t.dtype) == (rest(x.shape), x.dtype)]
            pieces = [
                x,
                *(
                    self.pick([*alike, self.leaf(x.shape, x.dtype)])
                    for _ in range(self.pick([1, 2]))
                ),
            ]
            pieces = pieces[:: self.pick([1, -1])]
            joined = np.concatenate([self.values[piece] for piece in pieces], axis)
            self.note(self.graph.concat(pieces, axis), joined)

    def broadcast(self, x):
        shape = [*[2] * (x.ndim < 4), *(3 if size == 1 else size for size in x.shape)]
        self.apply("broadcast_to", np.broadcast_to, x, shape)

    def take(self, x):
        if 0 < x.ndim < 5:
            axis, shape = int(self.rng.integers(x.ndim)), self.pick([(), (3,), (2, 2)])
            name = self.pick(["take", "take_along_axis"])
            shape = shape if name == "take" else (*x.shape[:axis], 3, *x.shape[axis + 1 :])
            indices = self.given(np.array(self.rng.integers(-x.shape[axis], x.shape[axis], shape)))
            self.apply(name, getattr(np, name), x, indices, axis)

    def pad(self, x):
        if not x.ndim:
            return
        mode, image = self.pick(["constant", "constant", "reflect", "edge", "wrap"]), self.image(x)
        widths = self.rng.integers(0, 3, (x.ndim, 2))
        if image and self.chance(0.8):
            widths[[0, 1 if image[0] == "NCHW" else -1]] = 0
        padded = self.apply("pad", np.pad, x, widths.tolist(), mode)
        if padded in self.usable and self.chance(0.5):
            self.forward(padded)

    def pool(self, x):
        if not (image := self.image(x)):
            return
        (layout, first, back), rank = image, x.ndim - 2
        if is_float(x.dtype) and self.chance(0.3) and min(first(self.values[x]).shape[2:]) > 1:
            method, name, size, stride = "average_pool", "avg", 2, 2
        else:
            method, name, size, stride = "max_pool", "max", 3, self.pick([1, 1, 2])
        function = getattr(functional, f"{name}_pool{rank}d")

        def meaning(a, _):
            return back(by_torch(lambda t: function(t, size, stride, 1), first(a)))

        if x.dtype.itemsize < 8 or is_float(x.dtype):
            self.apply(method, meaning, x, size, stride=stride, padding=1, layout=layout)

    def resize(self, x):
        if not is_float(x.dtype) or not (image := self.image(x)):
            return
        (layout, first, back), mode = image, self.pick(["nearest", "linear"])
        size = [n * self.pick([1, 2]) for n in first(self.values[x]).shape[2:]]
        named = ["linear", "bilinear", "trilinear"][x.ndim - 3] if mode == "linear" else mode

        def meaning(a, _):
            return back(by_torch(lambda t: functional.interpolate(t, size, mode=named), first(a)))

        self.apply("resize", meaning, x, size, mode=mode, layout=layout)

    def kernel(self, x):
        if x.dtype == np.float32:
            launch = {"global_size": x.size, "local_size": 1, "options": "-DI=get_global_id(0)"}
            (y,) = self.graph.kernel(
                NEGATE, "negate", inputs=[x], outputs=[(x.shape, x.dtype)], **launch
            )
            self.note(y, -self.values[x])
