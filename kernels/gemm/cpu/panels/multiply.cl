/* A GATHER whose filter is packed as layout.cl describes, and whose image is read in place.
 *
 * Nothing is copied, so a work-item can be small, which keeps the cores evenly loaded. For each
 * slice of the depth it takes its tiles of rows through its panels. The parameters are those of gemm.cl.
 */

#include "gemm/cpu/panels/layout.cl"

#define FEW_ROWS 2 /* of the tiles that end a block */
#define PASS 4 /* terms in one pass of the unrolled loop */
#define LEAST_UNROLLED_RUN 16
#define MOST_PANELS (MAX_LANES / TILE_COLUMNS)
#define TILE_SUMS (TILE_ROWS * TILE_VECTORS)
#define EACH_ROW UNROLLED for (int m = 0; m < TILE_ROWS; m++) if (m < height)
#define EACH_VECTOR UNROLLED for (int v = 0; v < TILE_VECTORS; v++) if (v < vectors)
#define EACH_SUM EACH_ROW EACH_VECTOR

/* Memory that is prefetched in order, a step for every two terms. */
typedef struct {
    size_t next, step;
} Stream;

typedef struct {
    const Table *rows, *depth;
    const int *image_size;
    global const input_t *image, *zeros;
    int run, first_run; /* the slice may begin inside one */
    int first, count;   /* of the tile's rows. Those past the end repeat the last */
    bool meets_padding;
    Stream image_ahead;
} Tile;

/* Whether any of the tile's rows has a cell in the padding for some term. */
INLINE bool meets_padding(const Tile *tile) {
    int8 outside = 0;
    UNROLLED for (int axis = 0; axis < 3; axis++) {
        const int8 cells = vload8(0, tile->rows->cell[axis] + tile->first);
        outside |= cells + tile->depth->low[axis] < 0 | cells + tile->depth->high[axis] >= tile->image_size[axis];
    }
    return any(outside & vload8(0, lane_numbers) < tile->count);
}

/* Points the rows whose cell for term k is padding at the zeros. False if all are. */
INLINE bool avoid_padding(global const input_t **row, const Tile *tile, int k, int height) {
    int8 inside = -1;
    UNROLLED for (int axis = 0; axis < 3; axis++) {
        const int8 cells = vload8(0, tile->rows->cell[axis] + tile->first) + tile->depth->cell[axis][k];
        inside &= as_uint8(cells) < (uint)tile->image_size[axis];
    }
    inside &= vload8(0, lane_numbers) < tile->count;
    global const input_t *zeros = tile->zeros - tile->depth->offset[0][k];
    EACH_ROW row[m] = ((const int *)&inside)[m] ? row[m] : zeros;
    return any(inside);
}

/* Left to itself, Clang finds so many forms of the loop's addresses that they spill. */
#if CLANG_ON_CPU
#define ADVANCE(address, step) ({ address += step; __asm__("" : "+r"(address)); })
#else
#define ADVANCE(address, step) (address += step)
#endif

#define STEP(cell, weights) \
    { \
        vector_t right[TILE_VECTORS]; \
        EACH_VECTOR right[v] = (weights)[v]; \
        EACH_SUM own[m][v] = add_product(FLIPPED((vector_t)LOAD(INPUT, row[m] + (cell)), FLIP_BITS), right[v], own[m][v]); \
    }

/* Sums the slice's terms from `k` to before `end`. The sizes are constants, so the sums stay in registers. */
INLINE void sum_terms(Tile *tile, global const vector_t *slice, Stream *weights_ahead, int k, int end,
                      local vector_t *sums, bool resumes, int height, int vectors) {
    vector_t own[TILE_ROWS][TILE_VECTORS];
    EACH_SUM own[m][v] = HAS_FLIP ? slice[v] : 0;
    const long *offset = tile->depth->offset[0];
    const bool is_unrolled = height == TILE_ROWS && tile->run >= LEAST_UNROLLED_RUN;
    int run_end = tile->meets_padding || is_unrolled ? tile->first_run : end;
    while (run_end <= k && k < end) run_end += tile->run;
    ROLLED for (; k < end; k = run_end, run_end += tile->run) {
        global const input_t *row[TILE_ROWS];
        EACH_ROW row[m] = tile->image + tile->rows->offset[0][tile->first + min(m, tile->count - 1)];
        if (tile->meets_padding && !avoid_padding(row, tile, k, height) && !HAS_FLIP) continue;
        global const vector_t *weights = slice + (k + 1) * vectors;
        const long *term = offset + k, *last = offset + min(run_end, end);
        if (is_unrolled) {
            size_t image_line = tile->image_ahead.next, weights_line = weights_ahead->next;
            const size_t image_step = tile->image_ahead.step, weights_step = weights_ahead->step;
            const long first = *term, count = (last - term) & -PASS;
            EACH_ROW row[m] += first;
            ROLLED for (global const vector_t *stop = weights + count * vectors; weights != stop; weights += PASS * vectors) {
                UNROLLED for (int i = 0; i < PASS; i++) {
                    if (i % 2) ADVANCE(image_line, image_step);
                    else ADVANCE(weights_line, weights_step);
                    PREFETCH(i % 2 ? image_line : weights_line);
                    STEP(i, weights + i * vectors)
                }
                EACH_ROW ADVANCE(row[m], PASS);
            }
            EACH_ROW row[m] -= first + count;
            tile->image_ahead.next = image_line;
            weights_ahead->next = weights_line;
            term += count;
        }
        ROLLED for (; term != last; term++, weights += vectors) STEP(*term, weights)
    }
    if (resumes) EACH_SUM own[m][v] += sums[m * TILE_VECTORS + v];
    EACH_SUM sums[m * TILE_VECTORS + v] = own[m][v];
}

/* Inlined, the pointers of the inner loop would spill. */
ALWAYS_OUTLINED void sum_tile(Tile *RESTRICT tile, global const vector_t *slice, Stream *RESTRICT ahead, int k,
                              int end, local vector_t *sums, bool resumes, int vectors) {
#define SUM_IF(n) \
    if (n <= TILE_VECTORS && vectors == n) { \
        if (tile->count > FEW_ROWS) sum_terms(tile, slice, ahead, k, end, sums, resumes, TILE_ROWS, n); \
        else sum_terms(tile, slice, ahead, k, end, sums, resumes, FEW_ROWS, n); \
    }
    SUM_IF(4) else SUM_IF(3) else SUM_IF(2) else SUM_IF(1)
}

/* The same for a whole slice, in short sums: see sums.cl. */
INLINE void sum_tile_in_blocks(Tile *tile, global const vector_t *slice, Stream *ahead, local vector_t *sums,
                               local vector_t *blocks, bool resumes, int vectors) {
    const int depth = tile->depth->count;
    ROLLED for (int k = 0; k < depth; k += SHORT_TERMS)
        sum_tile(tile, slice, ahead, k, min(k + SHORT_TERMS, depth), blocks, k > 0, vectors);
    ROLLED for (int m = 0; m < tile->count; m++)
        ROLLED for (int i = m * TILE_VECTORS; i < m * TILE_VECTORS + vectors; i++)
            sums[i] = resumes ? sums[i] + blocks[i] : blocks[i];
}

INLINE void store_tile(global result_t *result, const Epilogue *epilogue, const Tile *tile, const Panel *panel,
                       int features, local const vector_t *sums) {
    const int height = TILE_ROWS;
    long row[TILE_ROWS];
    EACH_ROW row[m] = tile->rows->offset[1][tile->first + min(m, tile->count - 1)];
    ROLLED for (int v = 0; v < panel->vectors; v++) {
        const long column = column_of(panel, v, features);
        vector_t own[TILE_ROWS];
        EACH_ROW own[m] = sums[min(m, tile->count - 1) * TILE_VECTORS + v];
        APPLY_EPILOGUE(epilogue, WIDTH, EACH_ROW, own[m], LOAD_VECTOR(RESULT, WIDTH, epilogue->bias + column),
                       LOAD_VECTOR(RESULT, WIDTH, epilogue->addend + column + row[m]), column + row[m], 1, WIDTH);
        EACH_ROW STORE_VECTOR(RESULT, WIDTH, result + column + row[m], own[m]);
    }
}

/* The cells of `tensor`, which is laid out like the result, for this panel of the next tile. */
INLINE void prefetch_tile(global const result_t *tensor, const Tile *tile, const Panel *panel) {
    const int height = TILE_ROWS;
    const long *row = tile->rows->offset[1] + tile->first;
    const size_t first = (size_t)(tensor + panel->first_column) + TILE_ROWS * (row[1] - row[0]) * sizeof(result_t);
    ROLLED for (int at = 0; at < panel->vectors * WIDTH * (int)sizeof(result_t); at += CACHE_LINE)
        EACH_ROW PREFETCH(first + at + row[m] * sizeof(result_t));
}

INLINE size_t step_to_cover(ulong bytes, ulong terms) {
    return min(2 * bytes / max(terms, 1UL) + (bytes > 0), (ulong)CACHE_LINE);
}

/* `find_item` counts columns first. */
INLINE size_t item_number(const Product *product, const Panels *panels) {
    size_t number = get_global_id(0);
    if (!panels->rows_first) return number;
    const size_t row = take(&number, product->row_blocks);
    return row * product->phases * product->groups * product->column_blocks + number;
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void
multiply_panels(global const input_t *image, global const vector_t *packed, global result_t *result,
                EPILOGUE_PARAMETERS, const Product product, const Panels panels) {
    local vector_t memory[LOCAL_VECTORS];
    Item item;
    find_item(&item, &product, item_number(&product, &panels));
    if (item.rows <= 0) return;
    const ProductPhase *phase = item.phase;
    const int features = product.extent[FEATURES], count = ceil_div(item.columns, TILE_COLUMNS);
    Panel own[MOST_PANELS];
    int vectors = 0;
    ROLLED for (int p = 0; p < count; p++) {
        own[p] = find_panel(&product, &panels, phase - product.phase, item.group, item.first_column / TILE_COLUMNS + p);
        vectors += own[p].vectors;
    }
    const long offset = phase->result_offset + item.group * product.result_group_stride;
    const Epilogue epilogue = epilogue_from((Epilogue)EPILOGUE_ARGUMENTS, item.group * features, offset);
    result += offset;

    Table rows, depth;
    tabulate(&rows, &product.rows, item.extent, 0, item.first_row, item.rows);
    const int tiles = ceil_div(item.rows, TILE_ROWS) + 1, block_depth = product.block_depth;
    Tile tile = {&rows, &depth, product.size, image + (phase->left_offset + item.group * product.left.group_stride),
                 (global const input_t *)packed, panels.run};
    tile.image_ahead.next = (size_t)(tile.image + rows.offset[0][item.rows - 1]);
    tile.image_ahead.step = step_to_cover(item.rows * panels.image_bytes, (ulong)(tiles - 1) * count * item.depth);

    const int slices = max(ceil_div(item.depth, block_depth), 1), sums_stride = slices > 1 ? TILE_SUMS : 0;
    const int4 origin = (int4)(phase->origin[0], phase->origin[1], phase->origin[2], 0);
    ROLLED for (int slice = 0; slice < slices; slice++) {
        local vector_t *sums = memory + TILE_SUMS;
        const bool resumes = start_slice(slice, slices, sums, tiles * count * sums_stride);
        const bool finishes = slice == slices - 1;
        const int done = slice * block_depth;
        tabulate(&depth, &product.depth, item.extent, origin, done, min(item.depth - done, block_depth));
        tile.first_run = panels.run - done % panels.run;
        /* After the last slice come the next panels, which this core is likely to get. */
        Stream ahead[MOST_PANELS];
        ROLLED for (int p = 0; p < count; p++) {
            const long next = finishes ? (long)vectors * panels.slices : (slice + 1L) * own[p].vectors;
            ahead[p].next = (size_t)(packed + own[p].at) + next * (block_depth + 1) * sizeof(vector_t);
            ahead[p].step = step_to_cover(own[p].vectors * block_depth * sizeof(vector_t), (tiles - 1) * depth.count);
        }
        ROLLED for (tile.first = 0; tile.first < item.rows; tile.first += tile.count) {
            const int rest = item.rows - tile.first;
            tile.count = min(rest, rest > 2 * FEW_ROWS ? TILE_ROWS : FEW_ROWS);
            tile.meets_padding = product.left.padded && depth.count && meets_padding(&tile);
            ROLLED for (int p = 0; p < count; p++, sums += sums_stride) {
                const Panel *panel = own + p;
                global const vector_t *weights = packed + panel->at + slice * (block_depth + 1L) * panel->vectors;
                if (finishes && tile.count == TILE_ROWS) {
                    prefetch_tile(result, &tile, panel);
                    if (epilogue.flags.has_addend) prefetch_tile(epilogue.addend, &tile, panel);
                }
                if (SHORT_SUMS && weights->s0) sum_tile_in_blocks(&tile, weights, ahead + p, sums, memory, resumes, panel->vectors);
                else sum_tile(&tile, weights, ahead + p, 0, depth.count, sums, resumes, panel->vectors);
                if (finishes) store_tile(result, &epilogue, &tile, panel, features, sums);
            }
        }
    }
}
