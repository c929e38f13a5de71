"""Seeded graphs of every operation, with their exact results from NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import graphconv
from graphconv.problem.reference import reference, reference_bias_gradient

NEGATE = "kernel void negate(global const float *x, global float *y) { y[I] = 0 - x[I]; }"


def pooled(x, size, stride, padding, *, average):
    """Of a channels-first array. The arguments have an entry for each spatial axis."""
    pads = [(0, 0), (0, 0), *((cells, cells) for cells in padding)]
    padded = np.pad(x.astype(np.float64), pads, constant_values=0 if average else -np.inf)
    windows = sliding_window_view(padded, size, axis=tuple(range(2, x.ndim)))
    windows = windows[:, :, *(slice(None, None, step) for step in stride)]
    return (np.mean if average else np.max)(windows, axis=tuple(range(-len(size), 0)))


class RandomGraph:
    """Operands are multiples of 1/4 up to 64, so that every sum is exact in float32."""

    def __init__(self, seed, steps=24):
        self.rng = np.random.default_rng(seed)
        self.graph = graphconv.Graph()
        self.inputs, self.values, self.usable = {}, {}, []
        self.keep(self.leaf((2, 16, 6, 6), constant=False))
        steps_by_weight = [self.forward] * 4 + [self.add] * 4 + [self.relu] * 3
        steps_by_weight += [self.gradient, self.gradient, self.pool, self.pool, self.concat]
        steps_by_weight += [self.relu_backward, self.cast, self.kernel, self.constant]
        for _ in range(steps):
            recent = min(self.rng.geometric(0.6), len(self.usable))
            self.keep(self.pick(steps_by_weight)(self.usable[-recent]))
        tensors = list(self.values)
        chosen = [*self.usable[-2:], tensors[-1], *(self.pick(tensors) for _ in range(3))]
        self.expected = {f"y{i}": self.values[t].astype(np.float32) for i, t in enumerate(chosen)}
        for name, tensor in zip(self.expected, chosen, strict=True):
            self.graph.output(name, tensor)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def note(self, tensor, value):
        assert tensor.shape == value.shape
        self.values[tensor] = value + 0.0
        return tensor

    def keep(self, tensor):
        value = self.values[tensor]
        small = np.abs(value).max() <= 64 and not (4 * value % 1).any()
        if small and value.ndim == 4 and value.shape[0] == 2 and value.shape[1] <= 48:
            self.usable.append(tensor)

    def leaf(self, shape, constant=None, density=1.0):
        array = self.rng.integers(-2, 3, shape) * (self.rng.random(shape) < density)
        array = array.astype(np.float32)
        if self.rng.random() < 0.7 if constant is None else constant:
            return self.note(self.graph.constant(array), array)
        name = f"x{len(self.inputs)}"
        self.inputs[name] = array
        return self.note(self.graph.input(name, shape, "float32"), array)

    def partner(self, shape):
        alike = [tensor for tensor in self.usable if tensor.shape == shape]
        return self.pick(alike) if alike else self.leaf(shape)

    def geometry(self, x):
        taps, groups = self.pick([1, 3, 3]), self.pick([1, 1, 1, 2])
        shape = (self.pick([16, 16, 32]), x.shape[1] // groups, taps, taps)
        options = {"padding": taps // 2, "stride": self.pick([1, 1, 1, 2]), "groups": groups}
        w = self.leaf(shape, density=3 / np.prod(shape[1:]))
        return w, options, self.pick([None, None, "implicit_gemm_nhwc"])

    def forward(self, x):
        w, options, solver = self.geometry(x)
        operands = [x, w, *([self.leaf(w.shape[:1])] if self.rng.random() < 0.4 else [])]
        options["activation"] = self.pick([None, None, None, "relu"])
        problem = graphconv.Problem("forward", x.shape, w.shape, bias=len(operands) > 2, **options)
        y = self.graph.forward(*operands, solver=solver, **options)
        return self.note(y, reference(problem, *map(self.values.get, operands)))

    def gradient(self, x):
        w, options, solver = self.geometry(x)
        data, weights = (
            graphconv.Problem(direction, x.shape, w.shape, **options)
            for direction in ("backward_data", "backward_weights")
        )
        dy, graph, value = self.partner(data.output_shape), self.graph, self.values
        dw = graph.backward_weights(x, dy, w.shape, solver=solver, **options)
        self.note(dw, reference(weights, value[x], value[dy]))
        self.note(graph.backward_bias(dy), reference_bias_gradient(value[dy], "NCHW"))
        dx = graph.backward_data(dy, w, x.shape, solver=solver, **options)
        return self.note(dx, reference(data, value[dy], value[w]))

    def add(self, a):
        shape = self.pick([a.shape, a.shape, a.shape, (a.shape[1], 1, 1), (1, a.shape[3])])
        a, b = (a, self.partner(shape))[:: self.pick([1, -1])]
        return self.note(self.graph.add(a, b), self.values[a] + self.values[b])

    def relu(self, x):
        return self.note(self.graph.relu(x), np.maximum(self.values[x], 0))

    def relu_backward(self, dy):
        y = self.partner(dy.shape)
        return self.note(self.graph.relu_backward(dy, y), self.values[dy] * (self.values[y] > 0))

    def cast(self, x):
        return self.note(self.graph.cast(x, "float32"), self.values[x])

    def concat(self, a):
        pieces, axis = [a, self.partner(a.shape)], self.pick([1, 1, -1]) if a.shape[3] < 7 else 1
        joined = np.concatenate([self.values[piece] for piece in pieces], axis)
        return self.note(self.graph.concat(pieces, axis), joined)

    def pool(self, x):
        average = self.rng.random() < 0.3
        size, stride = (2, 2) if average else (3, self.pick([1, 1, 2]))
        function = self.graph.average_pool if average else self.graph.max_pool
        value = pooled(self.values[x], (size,) * 2, (stride,) * 2, (1, 1), average=average)
        return self.note(function(x, size, stride=stride, padding=1), value)

    def kernel(self, x):
        (y,) = self.graph.kernel(
            NEGATE,
            "negate",
            inputs=[x],
            outputs=[(x.shape, x.dtype)],
            global_size=(np.prod(x.shape),),
            local_size=(1,),
            options=["-DI=get_global_id(0)"],
        )
        return self.note(y, -self.values[x])

    def constant(self, x):
        return self.relu(self.leaf(x.shape, constant=True))
