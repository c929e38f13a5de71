/* Addressing for the back ends whose work-items stage tiles in local memory: portable, mma and float32/.
 *
 * The product is image[row, depth] * other[column, depth]. Columns are features. Rows are
 * positions and depth is terms (a channel and a tap) in a GATHER, and the reverse otherwise.
 * An element's offset is the sum of its two indices' places, so each index is decoded only once.
 *
 * ROWS, COLUMNS, DEPTH   the tile of one work-group and one step
 * THREADS                work-items in a work-group
 * X_VECTOR               elements in one access to X, which is IMAGE, OTHER or RESULT
 * X_ALONG_DEPTH          1 if neighbouring work-items load along the depth
 * RESULT_ALONG_ROWS      1 if neighbouring rows of the result are the closer in memory
 * MANY_TAPS              1 if padding must be tested by coordinates, as a mask has too few bits
 * FUSED                  1 if there is an epilogue
 * BLOCK_STEPS            steps in one block of a long sum
 * ON_GPU                 1 if buffers are aligned for vector accesses, and unrolling pays
 */

#include "gemm/geometry.cl"

#if ON_GPU
#define UNROLL _Pragma("unroll")
#else
#define UNROLL
#endif

typedef struct {
    Divisor column_tiles, row_tiles, groups;
    int split_depth; /* a multiple of DEPTH */
    int taps_inner;  /* terms count taps within a channel, not channels within a tap */
    Divisor spacing[3]; /* of the taps */
    uint tap_bit[3], tap_mask[3]; /* each axis's first bit and all its bits; none if never padded */
} Tiling;

/* An element reads as zero when its two masks share a bit. A term sets one bit per axis, for its
 * tap; a position sets the bits of the taps that leave the image. The top two bits do the same
 * for indices past the end. */
#define ROW_ABSENT (1u << 30)
#define DEPTH_ABSENT (1u << 31)

typedef struct {
    offset_t offset;
    uint mask;
#if MANY_TAPS
    int cell[RANK];
#endif
} __attribute__((aligned(8))) Place;

typedef struct {
    Place image, other; /* `other`: the grid for a position, the filter for a term */
    bool present;
} Places;

/* One bit for each tap that lies less than `distance` cells from the first. */
INLINE uint taps_before(int distance, Divisor spacing) {
    return distance > 0 ? (2u << min(divide(distance - 1, spacing), 30)) - 1 : 0;
}

INLINE Places place_position(const Geometry *g, const Tiling *tiling, const Phase *phase, int index) {
    Places at = {{0}, {0}, index < g->position_count};
    index = min(index, g->position_count - 1);
    UNROLL for (int axis = RANK - 1; axis >= 0; axis--) {
        const int position = take_digit(&index, g->positions[axis]);
        const int cell = position * g->stride[axis] + phase->origin[axis];
        if (PHASES > 1) at.present &= position < phase->positions[axis];
        at.image.offset += cell * (offset_t)g->image.axis[axis];
        at.other.offset += position * (offset_t)g->grid.axis[axis];
#if MANY_TAPS
        at.image.cell[axis] = cell;
#else
        const int size = g->size[axis], from_edge = g->dilation[axis] < 0 ? size - 1 - cell : cell;
        const uint inside = taps_before(size - from_edge, tiling->spacing[axis]) ^
                            taps_before(-from_edge, tiling->spacing[axis]);
        at.image.mask |= ~inside << tiling->tap_bit[axis] & tiling->tap_mask[axis];
#endif
    }
    at.image.offset += index * (offset_t)g->image.outer;
    at.other.offset += index * (offset_t)g->grid.outer;
    return at;
}

INLINE Places place_term(const Geometry *g, const Tiling *tiling, const Phase *phase, int index) {
    Places at = {{0}, {0}, index < phase->tap_count * g->channels.value};
    index = at.present ? index : 0;
    int channel = 0;
    if (!tiling->taps_inner) channel = take_digit(&index, g->channels);
    UNROLL for (int axis = RANK - 1; axis >= 0; axis--) {
        const int tap = take_digit(&index, phase->taps[axis]);
        at.image.offset += tap * g->dilation[axis] * (offset_t)g->image.axis[axis];
        at.other.offset += tap * (offset_t)g->filter.axis[axis];
#if MANY_TAPS
        at.image.cell[axis] = tap * g->dilation[axis];
#else
        at.image.mask |= 1u << (tiling->tap_bit[axis] + tap) & tiling->tap_mask[axis];
#endif
    }
    channel += index;
    at.image.offset += channel * (offset_t)g->image.channel;
    at.other.offset += channel * (offset_t)g->filter.channel;
    return at;
}

INLINE Place masked_row(Places at) {
    at.image.mask |= at.present ? DEPTH_ABSENT : DEPTH_ABSENT | ROW_ABSENT;
    return at.image;
}

INLINE Places masked_depth(Places at) {
    at.other.mask = at.present ? ROW_ABSENT : ROW_ABSENT | DEPTH_ABSENT;
    at.image.mask |= at.other.mask;
    return at;
}

#if GATHER
#define place_row place_position
#define place_depth place_term
#define OTHER_VIEW(g) (g)->filter
#define RESULT_VIEW(g) (g)->grid
#define OTHER_COLUMN_STRIDE(g) (offset_t)(g)->filter.outer
#define RESULT_COLUMN_STRIDE(g) (offset_t)(g)->grid.channel
#else
#define place_row place_term
#define place_depth place_position
#define OTHER_VIEW(g) (g)->grid
#define RESULT_VIEW(g) (g)->filter
#define OTHER_COLUMN_STRIDE(g) (offset_t)(g)->grid.channel
#define RESULT_COLUMN_STRIDE(g) (offset_t)(g)->filter.outer
#endif

/* One work-group's share of the product. */
typedef struct {
    Phase phase;
    int first_row, first_column, first_depth, steps;
    int group, phase_index;
    long result_start;
    global const input_t *image, *other;
    global result_t *result;
} Tile;

INLINE int depth_of(const Geometry *g, const Phase *phase) {
    return GATHER ? phase->tap_count * g->channels.value : g->position_count;
}

/* Neighbouring tiles share rows, so that the image is read from memory once. The phases start one
 * later in each row, or a work-group that takes every nth tile might get only the longest. */
INLINE Tile locate_tile(
    const Geometry *g, const Tiling *tiling, int index, global const input_t *image, global const input_t *other,
    global result_t *result) {
    Tile tile;
    tile.first_column = take_digit(&index, tiling->column_tiles) * COLUMNS;
    const int phase = (uint)(index % PHASES + index / PHASES) % PHASES;
    tile.phase = select_phase(g, phase);
    index /= PHASES;
    tile.first_row = take_digit(&index, tiling->row_tiles) * ROWS;
    const int group = take_digit(&index, tiling->groups), split = index;

    const int depth = depth_of(g, &tile.phase);
    tile.group = group, tile.phase_index = phase;
    tile.first_depth = split * tiling->split_depth;
    tile.steps = (clamp(depth - tile.first_depth, 0, tiling->split_depth) + DEPTH - 1) / DEPTH;

    const long other_phase = GATHER ? tile.phase.filter_offset : tile.phase.grid_offset;
    const long result_phase = GATHER ? tile.phase.grid_offset : tile.phase.filter_offset;
    tile.result_start = RESULT_VIEW(g).offset + group * RESULT_VIEW(g).group + result_phase;
    tile.image = image + g->image.offset + group * g->image.group;
    tile.other = other + OTHER_VIEW(g).offset + group * OTHER_VIEW(g).group + other_phase;
    tile.result = result + tile.result_start + split * g->split_stride;
    return tile;
}

/* Depth indices are decoded together, into a ring of two halves, and read by every work-item. */
#define TABLE_HALF (4 * DEPTH > 128 ? 4 * DEPTH : 128)
#define TABLE_STEPS (TABLE_HALF / DEPTH)

typedef struct {
    Place image[2 * TABLE_HALF], other[2 * TABLE_HALF];
} DepthTable;

/* Decodes TABLE_STEPS steps from `step`, a multiple of that. A barrier must follow before use. */
INLINE void fill_table(
    local DepthTable *table, const Geometry *g, const Tiling *tiling, const Tile *tile, int step) {
    for (int i = get_local_id(0); i < TABLE_HALF; i += THREADS) {
        const uint depth = step * DEPTH + i;
        const Places at = masked_depth(place_depth(g, tiling, &tile->phase, tile->first_depth + depth));
        table->image[depth % (2 * TABLE_HALF)] = at.image;
        table->other[depth % (2 * TABLE_HALF)] = at.other;
    }
}

/* Called with each step that is loaded, it keeps the table one half ahead. */
INLINE void refill_table(
    local DepthTable *table, const Geometry *g, const Tiling *tiling, const Tile *tile, int step) {
    if ((uint)step % TABLE_STEPS == 0 && step + TABLE_STEPS < tile->steps)
        fill_table(table, g, tiling, tile, step + TABLE_STEPS);
}

/* Load i of this work-item covers X_VECTOR elements from (LOAD_OUTER, LOAD_DEPTH) of X's tile. */
#define IMAGE_OUTER ROWS
#define OTHER_OUTER COLUMNS
#define VECTORS(X) (X##_OUTER * DEPTH / X##_VECTOR)
#define LOADS(X) ((VECTORS(X) + THREADS - 1) / THREADS)
#define LINE(X) ((X##_ALONG_DEPTH ? DEPTH : X##_OUTER) / X##_VECTOR)
#define WITHIN_LINE(X) ((uint)get_local_id(0) % LINE(X) * X##_VECTOR)
#define WHICH_LINE(X, i) ((uint)get_local_id(0) / LINE(X) + (i) * (THREADS / LINE(X)))
#define LOAD_OUTER(X, i) (X##_ALONG_DEPTH ? WHICH_LINE(X, i) : WITHIN_LINE(X))
#define LOAD_DEPTH(X, i) (X##_ALONG_DEPTH ? WITHIN_LINE(X) : WHICH_LINE(X, i))
#define HAS_LOAD(X) (VECTORS(X) >= THREADS || get_local_id(0) < VECTORS(X))
#define OUTER_PLACES(X) (X##_ALONG_DEPTH ? LOADS(X) : 1)

typedef struct {
    Place image[OUTER_PLACES(IMAGE)];
    offset_t other[OUTER_PLACES(OTHER)];
} OuterPlaces;

INLINE OuterPlaces place_loads(const Geometry *g, const Tiling *tiling, const Tile *tile) {
    OuterPlaces outer;
    UNROLL for (int i = 0; i < OUTER_PLACES(IMAGE); i++)
        outer.image[i] = masked_row(place_row(g, tiling, &tile->phase, tile->first_row + LOAD_OUTER(IMAGE, i)));
    /* Columns past the end start over, and their sums are never stored. If all repeated one column,
     * copies that bypass the first cache would queue for its few lines. */
    UNROLL for (int i = 0; i < OUTER_PLACES(OTHER); i++) {
        const int column = tile->first_column + LOAD_OUTER(OTHER, i);
        outer.other[i] = (column < g->features ? column : (int)((uint)column % g->features)) * OTHER_COLUMN_STRIDE(g);
    }
    return outer;
}

typedef struct {
    global const input_t *address;
    bool present;
} Source;

/* Two instructions. Given plain pointer arithmetic, GPU compilers regroup the terms into five, or
 * keep a whole address per load in registers. */
INLINE global const input_t *address_of(global const input_t *start, offset_t a, offset_t b) {
    const offset_t offset = (PASTE(u, OFFSET))a + (PASTE(u, OFFSET))b;
    return (global const input_t *)((size_t)start + (size_t)offset * sizeof(input_t));
}

#define TABLE_SLOT(X, step, i) ((uint)(step) % (2 * TABLE_STEPS) * DEPTH + LOAD_DEPTH(X, i))

INLINE Source image_cell(const Geometry *g, const Tile *tile, Place row, Place depth) {
    Source source = {address_of(tile->image, row.offset, depth.offset), !(row.mask & depth.mask)};
#if MANY_TAPS
    UNROLL for (int axis = 0; axis < RANK; axis++)
        source.present &= (uint)(row.cell[axis] + depth.cell[axis]) < (uint)g->size[axis];
#endif
    return source;
}

INLINE Source image_source(
    const Geometry *g, const Tile *tile, const OuterPlaces *outer, local const DepthTable *table,
    int step, int i) {
    return image_cell(g, tile, outer->image[IMAGE_ALONG_DEPTH ? i : 0], table->image[TABLE_SLOT(IMAGE, step, i)]);
}

INLINE Source other_source(
    const Geometry *g, const Tile *tile, const OuterPlaces *outer, local const DepthTable *table,
    int step, int i) {
    const offset_t column = outer->other[OTHER_ALONG_DEPTH ? i : 0];
    const Place depth = table->other[TABLE_SLOT(OTHER, step, i)];
    const Source source = {address_of(tile->other, column, depth.offset), !(depth.mask & DEPTH_ABSENT)};
    return source;
}

/* Long sums move into `totals` block by block. Those must not take registers, and only an index
 * that the compiler cannot know, here a zero, keeps an array in memory. */
#define DECLARE_TOTALS(count) sum_t banked[count], *totals = banked + (geometry.splits >> 20)
#define IS_LONG_SUM(tile) ((sum_t)0.5f != 0 && (tile).steps > BLOCK_STEPS)

/* What the addition rounds away stays in the running sum, so the totals lose nothing. */
INLINE void bank_sums(sum_t *sums, sum_t *totals, int count, bool first) {
    UNROLL for (int i = 0; i < count; i++) {
        const sum_t before = first ? 0 : totals[i], after = before + sums[i];
        const sum_t rest = sums[i] - (after - before);
        totals[i] = after;
        sums[i] = rest - rest == 0 ? rest : 0; /* an infinite total must not become NaN */
    }
}

/* A Tile has no copy of the epilogue: in a loop, NVIDIA's compiler would keep both in memory. */
#define TILE_BIAS (epilogue->bias + tile->group * g->features)
#define TILE_ADDEND (epilogue->addend + tile->result_start)

/* The epilogue of the cell at `offset` from the tile's result. */
INLINE sum_t finish(const Geometry *g, const Tile *tile, const Epilogue *epilogue, sum_t sum, offset_t offset, int column) {
#if FUSED
    APPLY_EPILOGUE(epilogue, 1, , sum, LOAD(RESULT, TILE_BIAS + column),
                   LOAD(RESULT, TILE_ADDEND + offset), tile->result_start + offset, 0, 1);
#endif
    return sum;
}

INLINE void store_cell(const Geometry *g, const Tile *tile, const Epilogue *epilogue, sum_t sum, offset_t offset, int column) {
#if ATOMIC
    add_atomically(tile->result + offset, sum);
#else
    const sum_t value = finish(g, tile, epilogue, sum, offset, column);
    STORE(RESULT, tile->result + offset, value);
#endif
}
