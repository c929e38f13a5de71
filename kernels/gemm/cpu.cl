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
 * READS_IN_PLACE   1 if the input needs no conversion
 * ADDS_ATOMICALLY  1 if the result is float32
 */

#include "gemm/cpu_pack.cl"
#include "gemm/cpu_tile.cl"

INLINE Source source_of(global const input_t *data, long offset, const Operand *operand, int group,
                        const int *image_size) {
    const Source source = {data, offset + group * operand->group_stride, operand->size, image_size,
                           operand->padded};
    return source;
}

/* Takes the next digit of the work-item's number. */
INLINE int take(size_t *item, int radix) {
    const int digit = *item % radix;
    *item /= radix;
    return digit;
}

OUTLINED void add_sums(local vector_t *to, local const vector_t *from, int count, bool resumes) {
    ROLLED for (int i = 0; i < count; i++) to[i] = resumes ? to[i] + from[i] : from[i];
}

/* Packs one slice of the right operand, by way of `scratch` if it must be transposed. */
INLINE void pack_right(local vector_t *strips, local vector_t *scratch, int line_stride,
                       const Block *block, const Source *source, const Operand *operand,
                       Pieces *pieces) {
    const Table *columns = block->columns, *depth = block->depth;
    if (!operand->along_depth) {
        cut(pieces, columns, 0, operand->step);
        pack(strips, 1, block->strip_stride, source, depth, 1, 0, depth->count, pieces);
        return;
    }
    cut(pieces, depth, 1, operand->step);
    for (int j = 0; j < block->vectors; j++) {
        const int lines = min(columns->count - j * WIDTH, WIDTH);
        pack(scratch, line_stride, 1, source, columns, 0, j * WIDTH, lines, pieces);
        ROLLED for (int i = lines * line_stride; i < WIDTH * line_stride; i++) scratch[i] = 0;
        transpose(strips + j * block->strip_stride, scratch, line_stride, pieces->vectors);
    }
}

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

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void
gemm_cpu(global const input_t *left, global const input_t *right, global result_t *result,
         global const result_t *bias, global const result_t *addend, const Product product) {
    local vector_t memory[LOCAL_VECTORS];
    Table rows, columns, depth, later_depth;
    Pieces pieces;
    Queue queue;
    clear(&queue);

    /* Neighbours share rows of the left operand, and phases of unequal work alternate. */
    size_t item = get_global_id(0);
    const ProductPhase *phase = product.phase + take(&item, product.phases);
    const int group = take(&item, product.groups);
    int extent[10];
    for (int i = 0; i < 4; i++) extent[i] = product.extent[i];
    for (int i = 0; i < 6; i++) extent[4 + i] = phase->extent[i];
    const int first_column = take(&item, product.column_blocks) * product.block_columns;
    const int first_row = take(&item, product.row_blocks) * product.block_rows;
    const int split = item;
    const int row_count = min(index_count(&product.rows, extent) - first_row, product.block_rows);
    const int column_count =
        min(index_count(&product.columns, extent) - first_column, (int)product.block_columns);
    if (row_count <= 0 || column_count <= 0) return;
    const long whole_depth = index_count(&product.depth, extent);
    const int first_depth = whole_depth * split / product.splits;
    const int depth_count = whole_depth * (split + 1) / product.splits - first_depth;
    const int slices = max(ceil_div(depth_count, (int)product.block_depth), 1);

    const int4 origin = (int4)(phase->origin[0], phase->origin[1], phase->origin[2], 0);
    const Source left_source =
        source_of(left, phase->left_offset, &product.left, group, product.size);
    const Source right_source =
        source_of(right, phase->right_offset, &product.right, group, product.size);
    const long result_offset =
        phase->result_offset + group * product.result_group_stride + split * product.split_stride;
    tabulate(&columns, &product.columns, extent, 0, first_column, column_count);

    long packed_offset[MAX_LANES];
    for (int k = 0; k < product.block_depth; k++)
        packed_offset[k] = product.left.along_depth ? k : k * WIDTH;

    Block block;
    block.packed_offset = packed_offset;
    block.result = result + result_offset;
    block.bias = product.has_bias ? bias + group * product.extent[FEATURES] : bias;
    block.addend = product.has_addend ? addend + result_offset : addend;
    block.strips = memory;
    block.rows = &rows;
    block.columns = &columns;
    block.depth = &depth;
    block.strip_stride = product.strip_stride;
    block.vectors = ceil_div(column_count, WIDTH);
    block.first_column = first_column;
    block.has_bias = product.has_bias;
    block.bias_by_row = product.bias_by_row;
    block.has_addend = product.has_addend;
    block.relu = product.relu;
    block.atomic = product.atomic;
    ROLLED for (int j = 0; j < block.vectors; j++)
        block.contiguous[j] = !product.atomic && (j + 1) * WIDTH <= column_count &&
                              evenly_spaced(columns.offset[1] + j * WIDTH, 1);

    local vector_t *scratch = memory + product.scratch_at, *sums = memory + product.sums_at;
    const int sums_stride = slices > 1 ? block.vectors * TILE_ROWS : 0;
    const int sum_count = ceil_div(row_count, TILE_ROWS) * sums_stride;

    for (int slice = 0; slice < slices; slice++) {
        block.finishes = slice == slices - 1;
        block.resumes = slice > 0;
        /* A second level of sums keeps the rounding error of millions of terms small. */
        if (block.finishes && slice > FOLD_SLICES) {
            add_sums(sums, sums + sum_count, sum_count, true);
        } else if (!block.finishes && slice > 0 && slice % FOLD_SLICES == 0) {
            add_sums(sums + sum_count, sums, sum_count, slice > FOLD_SLICES);
            block.resumes = false;
        }

        const int done = slice * product.block_depth;
        tabulate(&depth, &product.depth, extent, origin, first_depth + done,
                 min(depth_count - done, (int)product.block_depth));
        if (depth.count)
            pack_right(memory, scratch, product.line_stride, &block, &right_source, &product.right,
                       &pieces);
        if (product.left.along_depth) cut(&pieces, &depth, 0, product.left.step);

        /* After the last slice comes the next work-item, which this core is likely to run. */
        int later_row = first_row, later_column = first_column;
        const int later_done = block.finishes ? 0 : done + product.block_depth;
        if (block.finishes) later_column += product.block_columns;
        if (later_column >= index_count(&product.columns, extent)) {
            later_column = 0;
            later_row += product.block_rows;
        }
        if (product.left.prefetched || product.right.prefetched)
            tabulate(&later_depth, &product.depth, extent, 0, first_depth + later_done,
                     min(depth_count - later_done, (int)product.block_depth));

        for (int band = 0; band < row_count; band += product.band_rows) {
            block.first_row = first_row + band;
            tabulate(&rows, &product.rows, extent, 0, block.first_row,
                     min(row_count - band, (int)product.band_rows));
            const int rest = row_count - band - product.band_rows;
            if (product.left.prefetched)
                enqueue(&queue, &left_source, &product.left, &product.rows, extent,
                        rest > 0 ? block.first_row + product.band_rows : later_row,
                        min(rest > 0 ? rest : row_count, (int)product.band_rows),
                        rest > 0 ? &depth : &later_depth, 0);
            /* The last two bands give time enough, and no time to be evicted. */
            if (product.right.prefetched && rest <= product.band_rows && (rest > 0 || band == 0))
                enqueue(&queue, &right_source, &product.right, &product.columns, extent,
                        later_column, column_count, &later_depth, 1);
            multiply_band(&block, &left_source, &product.left, &pieces, scratch,
                          product.line_stride, sums + band / TILE_ROWS * sums_stride, sums_stride, &queue);
        }
    }
}
