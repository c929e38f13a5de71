/* A filter packed in panels, each up to TILE_VECTORS vectors of features wide.
 *
 * First come MAX_LANES zeros, which stand in for the image's padding. Then, by phase, group, panel and
 * slice of the depth, come a head and a row for each term. A last vector that would be short
 * overlaps the one before, in the same panel.
 *
 * The head is where the sums start, if bits are flipped. Otherwise it is not zero if values repeat.
 */

#include "gemm/cpu/item.cl"

#define TILE_COLUMNS (TILE_VECTORS * WIDTH)
#define ZERO_VECTORS (MAX_LANES / WIDTH)

typedef struct {
    long image_bytes; /* to prefetch for each row */
    int slices;       /* of the phase that has most */
    int run;          /* terms that are neighbours in one cell of the image */
    int rows_first;   /* neighbouring work-items share panels, and not rows */
    int unused;
} Panels;

typedef struct {
    long at; /* of its first slice, in vectors */
    int first_column, vectors;
} Panel;

INLINE Panel find_panel(const Product *product, const Panels *panels, int phase, int group, int number) {
    const int features = product->extent[FEATURES];
    const long vectors = ceil_div(features, WIDTH), count = ceil_div(features, TILE_COLUMNS);
    const int first = number * vectors / count, end = (number + 1) * vectors / count;
    const long before = ((long)phase * product->groups + group) * vectors + first;
    return (Panel){ZERO_VECTORS + before * panels->slices * (product->block_depth + 1), first * WIDTH, end - first};
}

INLINE int column_of(const Panel *panel, int vector, int features) {
    return min(panel->first_column + vector * WIDTH, features - WIDTH);
}
