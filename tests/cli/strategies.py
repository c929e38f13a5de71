"""Small problems with every option in play."""

from hypothesis import assume
from hypothesis import strategies as st

from graphconv.errors import ProblemError
from graphconv.problem.options import in_layout
from graphconv.problem.problem import DIRECTIONS, Problem


@st.composite
def problems(draw, dtypes=("float16", "bfloat16", "float32", "float64", "int8")):
    rank = draw(st.integers(1, 3))

    def per_axis(values):
        return tuple(draw(values) for _ in range(rank))

    dtype = draw(st.sampled_from(dtypes))
    direction = "forward" if dtype == "int8" else draw(st.sampled_from(DIRECTIONS))
    layout = tuple(draw(st.sampled_from(["NCHW", "NHWC"])) for _ in "xwy")
    groups, c, k = (draw(st.integers(1, 3)) for _ in range(3))
    transposed = draw(st.booleans())
    stride, dilation = per_axis(st.integers(1, 4)), per_axis(st.integers(1, 3))
    x = (draw(st.sampled_from([2, 1, 3, 0])), groups * c, *per_axis(st.integers(1, 9)))
    w = (*((groups * c, k) if transposed else (groups * k, c)), *per_axis(st.integers(1, 3)))
    reach = map(max, stride, dilation)
    try:
        return Problem(
            direction,
            in_layout(x, layout[0]),
            in_layout(w, layout[1]),
            dtype,
            stride=stride,
            dilation=dilation,
            padding=per_axis(st.tuples(st.integers(0, 3), st.integers(0, 3))),
            groups=groups,
            transposed=transposed,
            output_padding=tuple(draw(st.integers(0, n - 1)) for n in reach) if transposed else 0,
            layout=layout,
            bias=direction == "forward" and draw(st.booleans()),
            activation=draw(st.sampled_from([None, "relu"])) if direction == "forward" else None,
        )
    except ProblemError:  # the output has no cells
        assume(False)
