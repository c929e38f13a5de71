/* The image's tile in gemm.cl: how 128 producers copy it, and how a consumer reads its share. */

#include "gemm/nvidia/async_copy.cl"
#include "gemm/nvidia/float32/pieces.cl"

#define PRODUCERS 128
#define DECODED_STEPS (PRODUCERS / DEPTH)

/* The tile keeps the orientation of memory. Either way, a warp's read meets each bank once. */
#if IMAGE_ALONG_DEPTH
#define IMAGE_CELLS (ROWS * (DEPTH + 4))
#define IMAGE_CELL(row, depth) ((row) * (DEPTH + 4) + (depth))
#else
#define IMAGE_CELLS (DEPTH * (ROWS + 8))
#define IMAGE_CELL(row, depth) (((depth) % 8 * 4 + (depth) / 8) * (ROWS + 8) + (row))
#endif

/* A producer copies from each of its rows at each of its depths. */
#define RUN (32 / IMAGE_VECTOR) /* lanes that read one run of memory */
#if IMAGE_ALONG_DEPTH
#define OWN_ROWS (ROWS * RUN / PRODUCERS)
#define OWN_DEPTHS 1
#define OWN_ROW(item, i) ((item) / RUN + PRODUCERS / RUN * (i))
#define OWN_DEPTH(item, j) ((item) % RUN * IMAGE_VECTOR)
#else
#define OWN_ROWS (ROWS / 32)
#define OWN_DEPTHS (8 / IMAGE_VECTOR)
#define OWN_ROW(item, i) ((item) % RUN * IMAGE_VECTOR + 32 * (i))
#define OWN_DEPTH(item, j) ((item) / 32 * 8 + (item) % 32 / RUN + IMAGE_VECTOR * (j))
#endif
#define ROW_BATCH (OWN_ROWS % 16 ? OWN_ROWS : 16)

typedef struct {
    Place rows[ROWS], depths[PRODUCERS];
} ImagePlaces;

/* For DECODED_STEPS steps from `step`, a multiple of that. */
INLINE void decode_places(
    local ImagePlaces *places, const Geometry *g, const Tiling *tiling, const Tile *tile, int step, uint item) {
    if (step == 0) for (int row = item; row < ROWS; row += PRODUCERS)
        places->rows[row] = masked_row(place_row(g, tiling, &tile->phase, tile->first_row + row));
    places->depths[item] = masked_depth(place_depth(g, tiling, &tile->phase, tile->first_depth + step * DEPTH + item)).image;
}

/* The places are read first: a read of local memory between two copies would stall the second. */
INLINE void copy_image(
    local float *cells, local const ImagePlaces *places, const Geometry *g, const Tile *tile, uint step, uint item) {
    Place rows[ROW_BATCH], depths[OWN_DEPTHS];
    UNROLL for (int j = 0; j < OWN_DEPTHS; j++) depths[j] = places->depths[step % DECODED_STEPS * DEPTH + OWN_DEPTH(item, j)];
    UNROLL for (int first = 0; first < OWN_ROWS; first += ROW_BATCH) {
        UNROLL for (int i = 0; i < ROW_BATCH; i++) rows[i] = places->rows[OWN_ROW(item, first + i)];
        UNROLL for (int j = 0; j < OWN_DEPTHS; j++) {
            UNROLL for (int i = 0; i < ROW_BATCH; i++) {
                const Source from = image_cell(g, tile, rows[i], depths[j]);
                start_copy(cells + IMAGE_CELL(OWN_ROW(item, first + i), OWN_DEPTH(item, j)), from.address, IMAGE_VECTOR, from.present);
            }
        }
    }
}

/* The depths of lane q of four, in `row` and in the other row of the lane that has it. */
INLINE void read_rows(local const float *cells, int row, uint q, float values[2][8]) {
    UNROLL for (int h = 0; h < 2; h++) {
#if IMAGE_ALONG_DEPTH
        UNROLL for (int j = 0; j < 8; j += 4) {
            const float4 four = *(local const float4 *)(cells + IMAGE_CELL(row + h * ROW_STEP, 8 * q + j));
            values[h][j] = four.x, values[h][j + 1] = four.y, values[h][j + 2] = four.z, values[h][j + 3] = four.w;
        }
#else
        UNROLL for (int j = 0; j < 8; j++) {
            local const float *first = cells + IMAGE_CELL(row, j) + q * IMAGE_CELL(0, 8);
            if (!ROW_PAIRS) values[h][j] = first[8 * h];
            else values[h][j] = h ? ((local const float2 *)first)->y : ((local const float2 *)first)->x;
        }
#endif
    }
}
