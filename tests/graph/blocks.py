"""Blocks of real networks, channels-last. `weights(*shape)` gives a constant of positive cells."""

LAST = {"layout": "NHWC"}


def _normed(graph, x, weights, features, taps=1, groups=1):
    w = weights(features, taps, taps, x.shape[3] // groups)
    y = graph.forward(x, w, padding=taps // 2, groups=groups, **LAST)
    return graph.batch_norm(y, *(weights(features) for _ in range(4)), **LAST)


def inverted_residual(graph, x, weights):
    """EfficientNet's, with squeeze-and-excitation."""
    narrow, wide = x.shape[3], 4 * x.shape[3]
    h = graph.silu(_normed(graph, x, weights, wide))
    h = graph.silu(_normed(graph, h, weights, wide, 3, groups=wide))
    gate = graph.mean(h, (1, 2), keepdims=True)
    gate = graph.silu(graph.forward(gate, weights(24, 1, 1, wide), weights(24), **LAST))
    gate = graph.sigmoid(graph.forward(gate, weights(wide, 1, 1, 24), weights(wide), **LAST))
    return _normed(graph, h * gate, weights, narrow) + x


def convnext(graph, x, weights):
    narrow, wide = x.shape[3], 4 * x.shape[3]
    h = graph.forward(
        x, weights(narrow, 7, 7, 1), weights(narrow), padding=3, groups=narrow, **LAST
    )
    h = graph.layer_norm(h, weights(narrow), weights(narrow), axis=-1, eps=1e-6)
    h = graph.gelu(h @ weights(narrow, wide) + weights(wide))
    return x + (h @ graph.transpose(weights(narrow, wide)) + weights(narrow)) * weights(narrow)


def hard_swish_layer(graph, x, weights):
    h = _normed(graph, x, weights, 64, 3)
    return h * graph.clip(h + 3, 0, 6) / 6
