/* Which block of the problem a work-item computes. */

#include "gemm/cpu/index.cl"

/* Takes the next digit of the work-item's number. */
INLINE int take(size_t *item, int radix) {
    const int digit = *item % radix;
    *item /= radix;
    return digit;
}

/* A work-item's share of the problem. */
typedef struct {
    const ProductPhase *phase;
    int extent[10];
    int group, split;
    int first_row, first_column, first_depth, rows, columns, depth;
} Item;

/* Neighbours share rows of the left operand, and phases of unequal work alternate. */
INLINE void find_item(Item *item, const Product *product, size_t number) {
    item->phase = product->phase + take(&number, product->phases);
    item->group = take(&number, product->groups);
    item->first_column = take(&number, product->column_blocks) * product->block_columns;
    item->first_row = take(&number, product->row_blocks) * product->block_rows;
    item->split = number;
    for (int i = 0; i < 4; i++) item->extent[i] = product->extent[i];
    for (int i = 0; i < 6; i++) item->extent[4 + i] = item->phase->extent[i];
    const int rows = index_count(&product->rows, item->extent);
    const int columns = index_count(&product->columns, item->extent);
    const long depth = index_count(&product->depth, item->extent);
    item->rows = min(rows - item->first_row, product->block_rows);
    item->columns = min(columns - item->first_column, (int)product->block_columns);
    item->first_depth = depth * item->split / product->splits;
    item->depth = depth * (item->split + 1) / product->splits - item->first_depth;
}

/* Every FOLD_SLICES slices, the `count` sums move into the totals that follow them. True if the
 * slice is to be added to the sums. Outlined, it could get `sums` as a constant, which PoCL points
 * at other memory. */
INLINE bool start_slice(int slice, int slices, local vector_t *sums, int count) {
    local vector_t *totals = sums + count;
    const bool finishes = slice == slices - 1;
    if (finishes && slice > FOLD_SLICES) {
        ROLLED for (int i = 0; i < count; i++) sums[i] += totals[i];
    } else if (!finishes && slice == FOLD_SLICES) {
        ROLLED for (int i = 0; i < count; i++) totals[i] = sums[i];
        return false;
    } else if (!finishes && slice > 0 && slice % FOLD_SLICES == 0) {
        ROLLED for (int i = 0; i < count; i++) BANK(vector_t, totals[i], sums[i]);
    }
    return slice > 0;
}
