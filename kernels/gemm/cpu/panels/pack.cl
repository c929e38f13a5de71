/* Packs a filter as layout.cl describes. A work-item takes one slice of one panel.
 * The parameters are those of gemm.cl. */

#include "gemm/cpu/panels/layout.cl"
#include "gemm/cpu/strips.cl"

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void
pack_panels(global const input_t *filter, global vector_t *packed, const Product product, const Panels panels) {
    local vector_t strips[LOCAL_VECTORS];
    size_t number = get_global_id(0);
    if (!number) ROLLED for (int i = 0; i < ZERO_VECTORS; i++) packed[i] = 0;
    const int features = product.extent[FEATURES];
    const int slice = take(&number, panels.slices), which = take(&number, ceil_div(features, TILE_COLUMNS));
    Item item;
    find_item(&item, &product, number);
    const Panel panel = find_panel(&product, &panels, item.phase - product.phase, item.group, which);
    const int done = slice * product.block_depth, count = clamp(item.depth - done, 0, (int)product.block_depth);

    Table columns, depth;
    columns.count = panel.vectors * WIDTH;
    ROLLED for (int i = 0; i < columns.count; i++)
        columns.offset[0][i] = (column_of(&panel, i / WIDTH, features) + i % WIDTH) * product.columns.stride[0][0];
    tabulate(&depth, &product.depth, item.extent, 0, done, count);
    const Source source = {filter, item.phase->right_offset + item.group * product.right.group_stride,
                           product.right.size, product.size, false, 0};
    Pieces pieces;
    if (count) pack_right(strips, &product, &source, &columns, &depth, &pieces);

    const int stride = product.strip_stride;
    global vector_t *to = packed + panel.at + (long)slice * (product.block_depth + 1) * panel.vectors;
#if HAS_FLIP
    ROLLED for (int v = 0; v < panel.vectors; v++) *to++ = flip_offset(strips + v * stride, count);
#else
    sum_t head = 0;
#if SHORT_SUMS
    head = repeats(strips, stride, panel.vectors, count);
#endif
    ROLLED for (int v = 0; v < panel.vectors; v++) *to++ = head;
#endif
    ROLLED for (int k = 0; k < count; k++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) if (v < panel.vectors) *to++ = strips[v * stride + k];
}
