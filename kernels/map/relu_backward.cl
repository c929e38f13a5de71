/* dx = dy, or zero where y <= 0. A NaN in y lets dy through.
 *
 * TYPE    the element type
 * WIDTH   cells in one access
 * RUN     cells per work-item: a multiple of WIDTH on a CPU, and WIDTH itself on a GPU
 */

#include "common/walk.cl"

typedef STORAGE(TYPE) cell_t;
typedef VECTOR(ACCUMULATOR(TYPE), WIDTH) values_t;

kernel void relu_backward(global const cell_t *restrict dy, global const cell_t *restrict y,
                          global cell_t *restrict dx, const long count) {
    long at = (long)get_global_id(0) * RUN;
    const long end = min(at + RUN, count);
    for (; at + WIDTH <= end; at += WIDTH) {
#if RUN == WIDTH
        PACKET(TYPE, WIDTH) gradients, outputs;
        gradients.whole = PACKET_AT(TYPE, WIDTH, dy + at);
        outputs.whole = PACKET_AT(TYPE, WIDTH, y + at);
        UNROLL for (int i = 0; i < WIDTH; i++)
            gradients.lane[i] = DECODE(TYPE, &outputs.lane[i]) <= 0 ? 0 : gradients.lane[i];
        PACKET_AT(TYPE, WIDTH, dx + at) = gradients.whole;
#else
        const values_t gradients = LOAD_VECTOR(TYPE, WIDTH, dy + at);
        const values_t kept = LOAD_VECTOR(TYPE, WIDTH, y + at) <= 0 ? 0 : gradients;
        STORE_VECTOR(TYPE, WIDTH, dx + at, kept);
#endif
    }
    for (; at < end; at++) dx[at] = LOAD(TYPE, y + at) <= 0 ? 0 : dy[at];
}
