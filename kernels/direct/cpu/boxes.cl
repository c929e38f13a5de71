/* Moves a box of cells between a tensor and vectors in local memory.
 *
 * The lanes of a vector lie along one index of the convolution: they are neighbouring groups,
 * neighbouring images, or strips of one axis. Whichever it is, a lane is a convolution of its own,
 * so the arithmetic needs no shuffle, no unaligned load and no test for an edge.
 *
 * MASK   the integer type as wide as a sum
 */

#include "common/squares.cl"
#include "direct/cpu/vectors.cl"

/* The indices of a box, after its three axes. A packet is the groups that one vector holds. */
#define PACKETS 3
#define CHANNELS 4
#define BOX_RANK 5
#define IMAGES 5 /* a box has one, but lanes may lie along them */

typedef struct {
    long offset, stride[6];
    long lane;                /* the stride between lanes */
    int order[BOX_RANK];      /* of the indices in memory, outermost first */
    int lane_index;           /* that the lanes lie along */
    int lane_size;            /* of that index in the tensor */
    int lane_step, lane_unit; /* its values between two lanes, and between two vectors */
    int unused;
} View;

typedef struct {
    long first[6];
    int count[6];
    int pitch[BOX_RANK]; /* in local memory */
    local lanes_t *staged;
} Box;

/* The part of a box that starts `skipped` values along an index. */
INLINE Box part_of(Box box, int index, int skipped, int count) {
    box.first[index] += skipped;
    box.count[index] = count;
    if (index < BOX_RANK) box.staged += skipped * box.pitch[index];
    return box;
}

/* The lanes from `low` to before `high` are inside the tensor, for `count` values of their index. */
typedef struct {
    int low, high, count;
} Segment;

INLINE Segment segment_at(const View *view, long first, int most) {
    const long at = first * view->lane_unit, step = view->lane_step, size = view->lane_size;
    const long low = at < 0 ? min((step - 1 - at) / step, (long)WIDTH) : 0;
    const long high = at < size ? min((size - at + step - 1) / step, (long)WIDTH) : 0;
    long end = at + (long)most * view->lane_unit;
    if (low) end = min(end, (1 - low) * step);
    if (high) end = min(end, size - (high - 1) * step);
    const Segment segment = {low, high, (end - at + view->lane_unit - 1) / view->lane_unit};
    return segment;
}

/* Runs `use` for each `part` of a box that has one `segment`. */
#define EACH_SEGMENT(view, box, use) \
    ROLLED for (int done = 0, index = (view)->lane_index; done < (box).count[index];) { \
        const Segment segment = segment_at(view, (box).first[index] + done, (box).count[index] - done); \
        const Box part = part_of(box, index, done, segment.count); \
        use; \
        done += segment.count; \
    }

/* A box's innermost index in memory. */
typedef struct {
    long stride;
    int count, pitch;
} Line;

INLINE Line line_of(const View *view, const Box *box) {
    const int index = view->order[BOX_RANK - 1];
    const Line line = {view->stride[index], box->count[index], box->pitch[index]};
    return line;
}

INLINE long first_offset(const long *stride, const Box *box) {
    long offset = 0;
    EACH(index, 6) offset += box->first[index] * stride[index];
    return offset;
}

/* Runs `use` for each line of a box, in the order of memory. Lane 0 of its first vector, `staged`, is
 * at offset `at`. `other` follows `other_stride` as `at` follows the view. */
#define EACH_LINE(view, box, other_stride, use) \
    const int *order = (view)->order; \
    const long start = (view)->offset + first_offset((view)->stride, box); \
    const long other_start = first_offset(other_stride, box); \
    const long step = (view)->stride[order[3]], other_step = (other_stride)[order[3]]; \
    const int lines = (box)->count[order[3]], pitch = (box)->pitch[order[3]]; \
    int digit[3]; \
    ROLLED for (digit[0] = 0; digit[0] < (box)->count[order[0]]; digit[0]++) \
    ROLLED for (digit[1] = 0; digit[1] < (box)->count[order[1]]; digit[1]++) \
    ROLLED for (digit[2] = 0; digit[2] < (box)->count[order[2]]; digit[2]++) { \
        long at = start, other = other_start; \
        local lanes_t *staged = (box)->staged; \
        EACH(i, 3) { \
            at += digit[i] * (view)->stride[order[i]]; \
            other += digit[i] * (other_stride)[order[i]]; \
            staged += digit[i] * (box)->pitch[order[i]]; \
        } \
        ROLLED for (int left = lines; left > 0; left--, at += step, other += other_step, staged += pitch) { use } \
    }

/* Four cells of each lane become four vectors, and the other way round. Shuffles stay within a quad of
 * lanes, and so within 128 bits. */
#define QUAD_PAIRS(first, quad) first + quad, WIDTH + first + quad, first + quad + 1, WIDTH + first + quad + 1
#if WIDTH == 4
#define PAIRS(first) QUAD_PAIRS(first, 0)
#define JOINED(QUAD) QUAD(0)
#define EACH_QUAD_DOWN(USE) USE(0, s0123)
#elif WIDTH == 8
#define PAIRS(first) QUAD_PAIRS(first, 0), QUAD_PAIRS(first, 4)
#define JOINED(QUAD) (lanes_t)(QUAD(0), QUAD(4))
#define EACH_QUAD_DOWN(USE) USE(4, s4567) USE(0, s0123)
#else
#define PAIRS(first) QUAD_PAIRS(first, 0), QUAD_PAIRS(first, 4), QUAD_PAIRS(first, 8), QUAD_PAIRS(first, 12)
#define JOINED(QUAD) (lanes_t)(QUAD(0), QUAD(4), QUAD(8), QUAD(12))
#define EACH_QUAD_DOWN(USE) USE(12, scdef) USE(8, s89ab) USE(4, s4567) USE(0, s0123)
#endif
#ifdef __clang__
#define INTERLEAVE(a, b, first) __builtin_shufflevector(a, b, PAIRS(first))
#else
#define INTERLEAVE(a, b, first) shuffle2(a, b, (VECTOR(PASTE(u, MASK), WIDTH))(PAIRS(first)))
#endif

INLINE void transpose(lanes_t *rows) {
    const lanes_t a = INTERLEAVE(rows[0], rows[2], 0), b = INTERLEAVE(rows[1], rows[3], 0);
    const lanes_t c = INTERLEAVE(rows[0], rows[2], 2), d = INTERLEAVE(rows[1], rows[3], 2);
    rows[0] = INTERLEAVE(a, b, 0), rows[1] = INTERLEAVE(a, b, 2);
    rows[2] = INTERLEAVE(c, d, 0), rows[3] = INTERLEAVE(c, d, 2);
}

/* A line moves in squares as far as it can: lanes that are a multiple of 4 KiB apart evict each other's
 * cache lines between two quads. A last quad that would be short overlaps the one before. */
#define EACH_SQUARE(i, count) ROLLED for (long i = 0; i < ((count) & -WIDTH); i += WIDTH)
#define EACH_FOUR(i, count) \
    ROLLED for (long next = (count) & -WIDTH, i; i = min(next, (long)(count) - 4), next < (count); next += 4)

typedef VECTOR(MASK, WIDTH) mask_t;
#define MASKED(values, mask) \
    PASTE(as_, VECTOR(ACCUMULATOR(INPUT), WIDTH))(PASTE(as_, VECTOR(MASK, WIDTH))(values) & (mask))

OUTLINED void clear(const View *view, const Box *box) {
    const Line line = line_of(view, box);
    /* Volatile, or each short line becomes a call of memset. */
    EACH_LINE(view, box, view->stride,
        ROLLED for (long i = 0; i < line.count; i++) ((volatile local lanes_t *)staged)[i * line.pitch] = 0;)
}

/* Lanes outside the segment repeat the loads of one within it, and are masked. */
OUTLINED void load_segment(global const input_t *tensor, const View *view, const Box *box, Segment segment) {
    const Line line = line_of(view, box);
    const int low = segment.low, high = segment.high;
    long lane[WIDTH];
    union { mask_t whole; MASK lane[WIDTH]; } kept;
    EACH(i, WIDTH) lane[i] = clamp(i, low, high - 1) * view->lane, kept.lane[i] = i >= low && i < high ? -1 : 0;
    const mask_t mask = kept.whole;
    if (view->lane == 1 && high - low == WIDTH) {
        EACH_LINE(view, box, view->stride,
            ROLLED for (long i = 0; i < line.count; i++)
                staged[i * line.pitch] = LOAD_LANES(INPUT, tensor + at + i * line.stride);)
    } else if (line.stride == 1 && line.count >= 4) {
#define FOUR_CELLS(quad) LOAD_VECTOR(INPUT, 4, tensor + at + i + lane[quad + row])
        EACH_LINE(view, box, view->stride, EACH_SQUARE(i, line.count) {
            lanes_t square[WIDTH];
            EACH(j, WIDTH) square[j] = LOAD_LANES(INPUT, tensor + at + i + lane[j]);
            TRANSPOSE_SQUARE(lanes_t, square)
            EACH(j, WIDTH) staged[(i + j) * line.pitch] = MASKED(square[j], mask);
        } EACH_FOUR(i, line.count) {
            lanes_t rows[4];
            EACH(row, 4) rows[row] = JOINED(FOUR_CELLS);
            transpose(rows);
            EACH(row, 4) staged[(i + row) * line.pitch] = MASKED(rows[row], mask);
        })
    } else {
        EACH_LINE(view, box, view->stride, ROLLED for (long i = 0; i < line.count; i++) {
            Lanes values;
            EACH(j, WIDTH) values.lane[j] = LOAD(INPUT, tensor + at + i * line.stride + lane[j]);
            staged[i * line.pitch] = MASKED(values.whole, mask);
        })
    }
}

/* Cells outside `size` on an axis become zero. */
OUTLINED void load_box(global const input_t *tensor, const View *view, Box box, const int *size) {
    ROLLED for (int axis = 0; axis < 3; axis++) {
        if (axis == view->lane_index) continue;
        const long count = box.count[axis];
        const int low = clamp(-box.first[axis], 0L, count);
        const int high = clamp(size[axis] - box.first[axis], (long)low, count);
        const Box before = part_of(box, axis, 0, low), after = part_of(box, axis, high, count - high);
        if (low) clear(view, &before);
        if (high < count) clear(view, &after);
        if (low == high) return;
        box = part_of(box, axis, low, high - low);
    }
    EACH_SEGMENT(view, box,
        if (segment.low < segment.high) load_segment(tensor, view, &part, segment);
        else clear(view, &part))
}
