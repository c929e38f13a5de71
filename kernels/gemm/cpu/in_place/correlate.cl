/* A CORRELATE that packs only its right operand, one register tile wide.
 *
 * For each slice of the positions, a work-item takes all its rows past that panel, which stays in
 * the L1 cache. The rows lie in the filter's order. The parameters are those of gemm.cl, and:
 *
 * STRIP_STRIDE   vectors between the panel's strips. As a constant, it takes no registers
 */

#include "gemm/cpu/in_place/tile.cl"
#include "gemm/cpu/item.cl"
#include "gemm/cpu/strips.cl"

typedef struct {
    int by_tap;   /* a tile's rows all have one tap, so that its padding can be left out */
    int row_step; /* between the rows of such a tile */
    int copies;   /* the right operand's columns are neighbours, and none is padding */
} Tiling;

typedef struct {
    short first, count;
    bool starts_tap;
} Tile;

INLINE int list_tiles(Tile *tiles, const Table *rows, const Tiling *tiling, int height) {
    const int step = tiling->row_step;
    int count = 0;
    ROLLED for (int residue = 0; residue < min(step, rows->count); residue++)
        ROLLED for (int row = residue; row < rows->count; row += step) {
            const int before = row - step;
            const bool starts_tap = before < 0 || (tiling->by_tap && !same_cell(rows, row, rows->cell[0][before],
                                                                              rows->cell[1][before], rows->cell[2][before]));
            if (starts_tap || tiles[count - 1].count == height) tiles[count++] = (Tile){row, 0, starts_tap};
            tiles[count - 1].count++;
        }
    return count;
}

/* Packs what needs no masks. A last vector that would be short overlaps the one before. */
INLINE void copy_panel(local vector_t *strips, global const input_t *first, int columns, const Table *depth) {
    const long count = depth->count;
    ROLLED for (long k = 0; k < count; k++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) if (v * WIDTH < columns)
            strips[v * STRIP_STRIDE + k] =
                LOAD_VECTOR(INPUT, WIDTH, first + depth->offset[1][k] + min(v * WIDTH, columns - WIDTH));
}

#if ADDS_ATOMICALLY
INLINE void add_block(global result_t *result, const Table *rows, const Table *columns, local const sum_t *sums) {
    ROLLED for (int i = 0; i < rows->count; i++, sums += ceil_div(columns->count, WIDTH) * WIDTH)
        ROLLED for (int j = 0; j < columns->count; j++)
            add_atomically(result + (rows->offset[1][i] + columns->offset[1][j]), sums[j]);
}
#endif

/* A square at a time, which is transposed if its rows are neighbours in the result. */
INLINE void store_block(global result_t *result, const Table *rows, const Table *columns, bool overlaps,
                        local const vector_t *sums, local vector_t *square) {
    const int vectors = ceil_div(columns->count, WIDTH);
    ROLLED for (int next = 0; next < columns->count; next += WIDTH, sums++) {
        const int column = overlaps ? min(next, columns->count - WIDTH) : next;
        const long *across = columns->offset[1] + column;
        const int width = min(columns->count - column, WIDTH);
        const bool is_contiguous = width == WIDTH && evenly_spaced(across, 1);
        ROLLED for (int row = 0; row < rows->count; row += WIDTH) {
            const long *down = rows->offset[1] + row;
            const int height = min(rows->count - row, WIDTH);
            local const vector_t *own = sums + row * vectors;
            if (is_contiguous) {
                ROLLED for (int i = 0; i < height; i++)
                    STORE_VECTOR(RESULT, WIDTH, result + (down[i] + across[0]), own[i * vectors]);
            } else if (height == WIDTH && evenly_spaced(down, 1)) {
                transpose(square, own, vectors, 1);
                ROLLED for (int j = 0; j < width; j++) STORE_VECTOR(RESULT, WIDTH, result + (down[0] + across[j]), square[j]);
            } else {
                ROLLED for (int j = 0; j < width; j++)
                    ROLLED for (int i = 0; i < height; i++)
                        STORE(RESULT, result + (down[i] + across[j]), ((local const sum_t *)(own + i * vectors))[j]);
            }
        }
    }
}

/* Prefetches an operand's share of the next slice. `free` has the runs of its rows or columns. */
INLINE void look_at_slice(Lookahead *ahead, global const input_t *data, const Operand *operand, const Runs *free,
                          Runs *positions, const Table *next, int side, int turns) {
    positions->count = positions->bytes = 0;
    if (operand->prefetched)
        find_near_runs(positions, next->offset[side], next->count, sizeof(input_t), free->bytes / free->count);
    look_at(ahead, (size_t)data, positions, free, turns);
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void
correlate_in_place(global const input_t *left, global const input_t *right, global result_t *result,
                   const Product product, const Tiling tiling) {
    local vector_t memory[LOCAL_VECTORS];
    Item item;
    find_item(&item, &product, get_global_id(0));
    const ProductPhase *phase = item.phase;
    const int4 origin = (int4)(phase->origin[0], phase->origin[1], phase->origin[2], 0);
    const Source source = {right, phase->right_offset + item.group * product.right.group_stride, product.right.size,
                           product.size, product.right.padded, 0};
    result += phase->result_offset + item.group * product.result_group_stride + item.split * product.split_stride;

    Table rows, columns, depths[2];
    tabulate(&rows, &product.rows, item.extent, 0, item.first_row, item.rows);
    tabulate(&columns, &product.columns, item.extent, 0, item.first_column, item.columns);
    Runs free[2], positions[2];
    find_near_runs(free, rows.offset[0], item.rows, sizeof(input_t), 0);
    find_near_runs(free + 1, columns.offset[0], item.columns, sizeof(input_t), 0);
    Slice slice;
    slice.rows = &rows;
    slice.image_size = product.size;
    slice.left = left + (phase->left_offset + item.group * product.left.group_stride);
    slice.strips = memory;
    slice.sums = memory + product.sums_at;
    slice.vectors = ceil_div(item.columns, WIDTH);
    slice.row_step = tiling.row_step;
    const bool copies = tiling.copies && (product.atomic ? item.columns % WIDTH == 0 : item.columns >= WIDTH);
    Tile tiles[MAX_LANES];
    const int tile_count = list_tiles(tiles, &rows, &tiling, tile_height(slice.vectors));

    const int block_depth = product.block_depth, slices = max(ceil_div(item.depth, block_depth), 1);
    tabulate(depths, &product.depth, item.extent, origin, item.first_depth, min(item.depth, block_depth));
    ROLLED for (int number = 0; number < slices; number++) {
        const Table *depth = slice.depth = depths + number % 2;
        const int turns = tile_count * max(depth->count / SHORT_TERMS, 1);
        if (number + 1 < slices) {
            Table *next = depths + 1 - number % 2;
            const int done = (number + 1) * block_depth;
            tabulate(next, &product.depth, item.extent, origin, item.first_depth + done, min(item.depth - done, block_depth));
            look_at_slice(slice.ahead, slice.left, &product.left, free, positions, next, 0, turns);
            look_at_slice(slice.ahead + 1, right + source.offset, &product.right, free + 1, positions + 1, next, 1, turns);
        } else {
            find_near_runs(free, rows.offset[1], item.rows, sizeof(result_t), 0);
            find_near_runs(free + 1, columns.offset[1], item.columns, sizeof(result_t), 0);
            look_at(slice.ahead, (size_t)result, free + 1, free, turns);
            slice.ahead[1].at_once = 0;
        }
        Pieces pieces;
        if (copies) copy_panel(memory, right + (source.offset + columns.offset[0][0]), item.columns, depth);
        else if (depth->count) pack_right(memory, &product, &source, &columns, depth, &pieces);
#if SHORT_SUMS
        slice.repeats = repeats(memory, STRIP_STRIDE, slice.vectors, depth->count);
#endif
        slice.resumes = start_slice(number, slices, slice.sums, item.rows * slice.vectors);
        if (!product.left.padded) list_every_step(&slice.steps, depth);
        ROLLED for (const Tile *tile = tiles; tile != tiles + tile_count; tile++) {
            if (tile->starts_tap && product.left.padded) {
                const int tap[3] = {rows.cell[0][tile->first], rows.cell[1][tile->first], rows.cell[2][tile->first]};
                list_steps(&slice.steps, depth, tiling.by_tap ? tap : rows.low, tiling.by_tap ? tap : rows.high, product.size);
            }
            sum_tile(&slice, tile->first, tile->count);
        }
    }
#if ADDS_ATOMICALLY
    if (product.atomic) add_block(result, &rows, &columns, (local const sum_t *)slice.sums);
#endif
    if (!product.atomic) store_block(result, &rows, &columns, copies, slice.sums, memory);
}
