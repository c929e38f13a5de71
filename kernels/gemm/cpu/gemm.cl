/* result[row, column] = sum over depth of left[row, depth] * right[depth, column], on a CPU.
 *
 * A work-item owns one block of the result and is its own work-group. For each slice of the depth
 * it packs the right operand into strips, then walks down the rows in bands of register tiles.
 * Form, rank, phases and sizes are all arguments, so a device needs one program per element type.
 *
 * INPUT, RESULT    element types, as in types.cl
 * MASK             the integer type as wide as a sum
 * WIDTH            sums in a vector
 * TILE_ROWS, TILE_VECTORS   the register tile
 * MAX_LANES        the longest side of a packed block
 * RANK, PHASES, OFFSET   as in geometry.cl: the most that any launch needs
 * LOCAL_VECTORS    the size of the local memory
 * FOLD_SLICES      slices summed before they are added to the totals
 * SHORT_SUMS       1 for float32, whose sums must be short where terms repeat: see sums.cl
 * READS_IN_PLACE   1 if the input needs no conversion
 * ADDS_ATOMICALLY  1 if the result is float32
 */

#include "gemm/cpu/item.cl"
#include "gemm/cpu/strips.cl"
#include "gemm/cpu/tile.cl"

/* Multiplies the tabulated rows. Each row of tiles has its sums `sums_stride` after the last. */
INLINE void multiply_band(const Block *block, const Source *source, const Operand *operand,
                          Pieces *pieces, local vector_t *scratch, int line_stride,
                          local vector_t *sums, int sums_stride, Queue *queue) {
    const Table *rows = block->rows, *depth = block->depth;
    if (!operand->along_depth && depth->count) {
        cut(pieces, rows, 0, operand->step);
        pack(scratch, 1, block->strip_stride, source, depth, 0, 0, depth->count, pieces);
    }
    local const sum_t *packed = (local const sum_t *)scratch;
    TileRows tile;
    for (tile.first = 0; tile.first < rows->count; tile.first += TILE_ROWS, sums += sums_stride) {
        tile.count = min(rows->count - tile.first, TILE_ROWS);
        tile.is_packed = !operand->in_place;
        tile.depth = depth->count;
        if (source->padded && operand->along_depth && depth->count) {
            int places = 0;
            ROLLED for (int m = 0; m < tile.count; m++)
                places |= locate(rows, tile.first + m, depth, source->image_size);
            tile.is_packed |= places != INSIDE;
            if (places == OUTSIDE) tile.depth = 0;
        }
        if (!tile.depth && block->resumes && !block->finishes) continue;
        if (tile.is_packed && operand->along_depth && tile.depth)
            pack(scratch, line_stride, 1, source, rows, 0, tile.first, tile.count, pieces);
        EACH_ROW {
            const uint line = min(m, tile.count - 1), row = tile.first + line;
            if (!tile.is_packed)
                tile.in_place[m] = source->data + (source->offset + rows->offset[0][row]);
            else if (operand->along_depth)
                tile.packed[m] = packed + line * line_stride * WIDTH;
            else
                tile.packed[m] = packed + row / WIDTH * block->strip_stride * WIDTH + row % WIDTH;
        }
        multiply_tiles(block, &tile, sums, queue);
    }
}

/* Fills in how the block is stored, once its columns are tabulated. */
INLINE void aim_block(Block *block, const Product *product, const Item *item,
                      global result_t *result, const Epilogue *epilogue) {
    const long offset = item->phase->result_offset + item->group * product->result_group_stride +
                        item->split * product->split_stride;
    block->result = result + offset;
    block->epilogue = epilogue_from(*epilogue, item->group * product->extent[FEATURES], offset);
    block->first_column = item->first_column;
    block->vectors = ceil_div(item->columns, WIDTH);
    block->bias_by_row = product->bias_by_row;
    block->atomic = product->atomic;
    ROLLED for (int j = 0; j < block->vectors; j++)
        block->contiguous[j] = !product->atomic && (j + 1) * WIDTH <= item->columns &&
                               evenly_spaced(block->columns->offset[1] + j * WIDTH, 1);
}

/* Queues what follows the band at row `band` of the block. After the last slice comes the next
 * work-item, which this core is likely to run: the same block of the next group, if there is one. */
INLINE void look_ahead(Queue *queue, const Product *product, const Item *item, const Block *block,
                       int band, const Source *left, const Source *right, const Table *next_depth) {
    uint row = item->first_row, column = item->first_column;
    Source next_left = *left, next_right = *right;
    if (block->finishes && item->group + 1 < product->groups) {
        next_left.offset += product->left.group_stride;
        next_right.offset += product->right.group_stride;
    } else if (block->finishes) {
        column += product->block_columns;
    }
    if (column >= (uint)product->column_blocks * product->block_columns) {
        column = 0;
        row += item->rows;
    }
    const int band_rows = product->band_rows, rest = item->rows - band - band_rows;
    if (product->left.prefetched)
        enqueue(queue, rest > 0 ? left : &next_left, &product->left, &product->rows, item->extent,
                rest > 0 ? block->first_row + band_rows : row,
                min(rest > 0 ? rest : item->rows, band_rows),
                rest > 0 ? block->depth : next_depth, 0);
    /* The last two bands are time enough to fetch the right operand, but not to evict it. */
    if (product->right.prefetched && rest <= band_rows && (rest > 0 || band == 0))
        enqueue(queue, &next_right, &product->right, &product->columns, item->extent, column,
                item->columns, next_depth, 1);
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void
gemm_cpu(global const input_t *left, global const input_t *right, global result_t *result,
         EPILOGUE_PARAMETERS, const Product product) {
    local vector_t memory[LOCAL_VECTORS];
    Item item;
    find_item(&item, &product, get_global_id(0));
    if (item.rows <= 0 || item.columns <= 0) return;

    const ProductPhase *phase = item.phase;
    const int4 origin = (int4)(phase->origin[0], phase->origin[1], phase->origin[2], 0);
    const Source left_source = {left, phase->left_offset + item.group * product.left.group_stride,
                                product.left.size, product.size, product.left.padded, FLIP_BITS};
    const Source right_source = {right,
                                 phase->right_offset + item.group * product.right.group_stride,
                                 product.right.size, product.size, product.right.padded, 0};
    const int block_depth = product.block_depth, band_rows = product.band_rows;
    int run_ends[MAX_LANES / LEAST_MEAN_RUN];

    Table rows, columns, depth, next_depth;
    Pieces pieces;
    Queue queue;
    queue.next = 0;
    end_queue(&queue, 0);
    Block block;
    block.strips = memory;
    block.strip_stride = product.strip_stride;
    block.run_ends = run_ends;
    block.packed_step = product.left.along_depth ? 1 : WIDTH;
    block.rows = &rows;
    block.columns = &columns;
    block.depth = &depth;
    tabulate(&columns, &product.columns, item.extent, 0, item.first_column, item.columns);
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    aim_block(&block, &product, &item, result, &epilogue);

    local vector_t *scratch = memory + product.scratch_at, *sums = memory + product.sums_at;
    const int slices = max(ceil_div(item.depth, block_depth), 1);
    const int sums_stride = slices > 1 ? block.vectors * TILE_ROWS : 0;
    for (int slice = 0; slice < slices; slice++) {
        block.resumes = start_slice(slice, slices, sums, ceil_div(item.rows, TILE_ROWS) * sums_stride);
        block.finishes = slice == slices - 1;
        const int done = slice * block_depth, next = block.finishes ? 0 : done + block_depth;
        tabulate(&depth, &product.depth, item.extent, origin, item.first_depth + done,
                 min(item.depth - done, block_depth));
        if (product.left.prefetched || product.right.prefetched)
            tabulate(&next_depth, &product.depth, item.extent, 0, item.first_depth + next,
                     min(item.depth - next, block_depth));
        if (depth.count)
            pack_right(memory, &product, &right_source, &columns, &depth, &pieces);
#if HAS_FLIP
        ROLLED for (int j = 0; j < block.vectors; j++) /* each strip ends with where its sums start */
            memory[(j + 1) * block.strip_stride - 1] = flip_offset(memory + j * block.strip_stride, depth.count);
#elif SHORT_SUMS
        block.repeats = repeats(memory, block.strip_stride, block.vectors, depth.count);
#endif
        if (product.left.in_place) find_runs(run_ends, &depth);
        if (product.left.along_depth) cut(&pieces, &depth, 0, product.left.step);

        for (int band = 0; band < item.rows; band += band_rows) {
            block.first_row = item.first_row + band;
            tabulate(&rows, &product.rows, item.extent, 0, block.first_row,
                     min(item.rows - band, band_rows));
            look_ahead(&queue, &product, &item, &block, band, &left_source, &right_source,
                       &next_depth);
            multiply_band(&block, &left_source, &product.left, &pieces, scratch,
                          product.line_stride, sums + band / TILE_ROWS * sums_stride, sums_stride,
                          &queue);
        }
    }
}
