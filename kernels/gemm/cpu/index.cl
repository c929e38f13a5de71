/* The problem as cpu/launch.py passes it, and the tables that turn its indices into addresses. */

#include "common/sums.cl"
#include "gemm/cpu/dot.cl"
#include "gemm/geometry.cl"

/* Vectors of offsets are wider than a register, which matters only to calls that stay calls. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wunknown-warning-option"
#pragma clang diagnostic ignored "-Wpsabi"
#endif

/* A copy in each caller would slow the build. */
#define OUTLINED static __attribute__((noinline))
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define CLANG_ON_CPU 1
#define RESTRICT restrict
#define ALWAYS_OUTLINED OUTLINED __attribute__((used)) /* PoCL drops `noinline`, but heeds this */
#define PREFETCH(address) __builtin_prefetch((const void *)(size_t)(address), 0, 2) /* PoCL ignores prefetch() */
#define PREFETCH_NEAR(address) __builtin_prefetch((const void *)(size_t)(address), 0, 3)
#else
#define CLANG_ON_CPU 0
#define RESTRICT /* Oclgrind cannot run what this becomes in an inlined function */
#define ALWAYS_OUTLINED OUTLINED
#define PREFETCH(address) ((void)(address))
#define PREFETCH_NEAR PREFETCH
#endif
#define CACHE_LINE 64

#define UNROLLED _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define WIDE(type) PASTE(type, WIDTH)
#define LOAD_WIDE(p) WIDE(vload)(0, p)
#if CLANG_ON_CPU /* as in types.cl, for private memory */
#define STORE_WIDE(p, value) ({ typedef __typeof__(value) __attribute__((aligned(4))) loose; *(loose *)(p) = (value); })
#else
#define STORE_WIDE(p, value) WIDE(vstore)(value, 0, p)
#endif
#define DIGITS 4
#define FEATURES 3 /* in Product.extent */

typedef WIDE(ACCUMULATOR(INPUT)) vector_t;

/* Rows, columns or depth: an index of four digits, fastest first, into two of the matrices. */
typedef struct {
    long stride[2][DIGITS];
    int step[DIGITS];    /* image cells per unit, on the axis below */
    char axis[DIGITS];
    char extent[DIGITS]; /* which of the work-item's extents is the radix */
} Index;

typedef struct {
    long group_stride, size;
    char padded;      /* cells outside the image read as zero */
    char along_depth; /* vectors are loaded along the depth, not across it */
    char step;        /* elements between the lanes of a load: 1 or 2 */
    char in_place;    /* left only: tiles without padding are not packed */
    char prefetched, unused[3];
} Operand;

typedef struct {
    long left_offset, right_offset, result_offset;
    int origin[3], extent[6], unused;
} ProductPhase;

typedef struct {
    Index rows, columns, depth;
    Operand left, right;
    ProductPhase phase[PHASES];
    long result_group_stride, split_stride;
    int extent[4], size[3];
    int groups, phases, splits, row_blocks, column_blocks, block_rows;
    short block_columns, block_depth, band_rows;
    short strip_stride, line_stride; /* these and the next count vectors of local memory */
    char bias_by_row, atomic;
    int scratch_at, sums_at;
} Product;

/* Consecutive values of an index. The slack takes the last vector that is stored. */
typedef struct {
    long offset[2][MAX_LANES + WIDTH];
    int cell[3][MAX_LANES + WIDTH];
    int count, low[3], high[3]; /* the cells' bounding box */
} Table;

typedef struct {
    global const input_t *data;
    long offset, size; /* of the group's first element, and of the tensor */
    const int *image_size;
    bool padded;
    int flip; /* bits to invert in each packed element: see dot.cl */
} Source;

constant int lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

INLINE int ceil_div(int numerator, int denominator) {
    return ((uint)numerator + denominator - 1) / denominator;
}

INLINE int index_count(const Index *index, const int *extent) {
    int count = 1;
    for (int d = 0; d < DIGITS; d++) count *= extent[index->extent[d]];
    return count;
}

/* Tabulates `count` values from `first`, one run of the fastest digit at a time. */
OUTLINED void tabulate(Table *table, const Index *index, const int *extent, int4 origin,
                       int first, int count) {
    table->count = count;
    int digit[DIGITS], radix[DIGITS];
    for (int d = 0; d < DIGITS; d++) {
        radix[d] = max(extent[index->extent[d]], 1);
        digit[d] = first % radix[d];
        first /= radix[d];
    }
    const int4 axes = (int4)(0, 1, 2, 3);
    int4 step[DIGITS], low = INT_MAX, high = INT_MIN;
    for (int d = 0; d < DIGITS; d++) step[d] = (axes == index->axis[d]) & index->step[d];
    const WIDE(int) lanes = LOAD_WIDE(lane_numbers);
    const WIDE(long) ramp0 = WIDE(convert_long)(lanes) * index->stride[0][0];
    const WIDE(long) ramp1 = WIDE(convert_long)(lanes) * index->stride[1][0];

    for (int i = 0; i < count;) {
        long offset0 = 0, offset1 = 0;
        int4 cell = origin;
        UNROLLED for (int d = 0; d < DIGITS; d++) {
            offset0 += digit[d] * index->stride[0][d];
            offset1 += digit[d] * index->stride[1][d];
            cell += digit[d] * step[d];
        }
        const int run = min(radix[0] - digit[0], count - i);
        const int4 last = cell + (run - 1) * step[0];
        low = min(low, min(cell, last));
        high = max(high, max(cell, last));
        for (int j = 0; j < run; j += WIDTH) {
            STORE_WIDE(table->offset[0] + i + j, ramp0 + (offset0 + j * index->stride[0][0]));
            STORE_WIDE(table->offset[1] + i + j, ramp1 + (offset1 + j * index->stride[1][0]));
            STORE_WIDE(table->cell[0] + i + j, cell.x + (lanes + j) * step[0].x);
            STORE_WIDE(table->cell[1] + i + j, cell.y + (lanes + j) * step[0].y);
            STORE_WIDE(table->cell[2] + i + j, cell.z + (lanes + j) * step[0].z);
        }
        i += run;
        digit[0] = 0;
        if (++digit[1] < radix[1]) continue;
        digit[1] = 0;
        if (++digit[2] < radix[2]) continue;
        digit[2] = 0;
        digit[3]++;
    }
    vstore3(low.xyz, 0, table->low);
    vstore3(high.xyz, 0, table->high);
}

/* Whether a whole vector's offsets are `step` apart. */
INLINE bool evenly_spaced(const long *offset, long step) {
    long differences = 0;
    UNROLLED for (int lane = 1; lane < WIDTH; lane++)
        differences |= offset[lane] - offset[0] - lane * step;
    return differences == 0;
}

enum { INSIDE = 1, OUTSIDE = 2, CROSSING = INSIDE | OUTSIDE };

/* Where the cells of all `lanes` lie, when added to those of one of `lines`. */
INLINE int locate(const Table *lines, int line, const Table *lanes, const int *size) {
    bool inside = true, outside = false;
    UNROLLED for (int axis = 0; axis < 3; axis++) {
        const int low = lines->cell[axis][line] + lanes->low[axis];
        const int high = lines->cell[axis][line] + lanes->high[axis];
        inside &= low >= 0 & high < size[axis];
        outside |= high < 0 | low >= size[axis];
    }
    return inside ? INSIDE : outside ? OUTSIDE : CROSSING;
}
