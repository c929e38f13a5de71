/* Copies a box of a tensor map as the copy engine would, but by work-items and with cp.async.
 *
 * That needs no descriptor, takes lines that are aligned to only half a packet, and on other
 * devices (EMULATED) stands in for the engine.
 */

#include "gemm/nvidia/async_copy.cl"
#include "gemm/nvidia/wgmma/tensor_map.cl"

typedef PASTE(u, OFFSET) wrapping_t;

/* What a program knows of a box when it is compiled. */
typedef struct {
    int lines, line_bytes;
    int first, last; /* the dimensions along which its lines follow each other */
    int vector;      /* cells in one copy, all present or all absent */
} BoxForm;

/* A line's coordinate within the box. Those of two numbers that share no bit add up. */
INLINE uint line_coordinate(const MapFields *fields, BoxForm form, uint line, int dimension) {
    if (dimension < form.first || dimension > form.last) return 0;
    if (form.first == form.last) return line;
    UNROLL for (int d = 1; d < 5; d++) {
        const uint shift = fields->shifts >> 8 * (d - 1) & 31;
        if (form.first <= d && d < dimension) line >>= shift;
        if (d == dimension && d < form.last) line = (line & ((1 << shift) - 1)) * fields->step[d];
    }
    return line;
}

/* Takes a warp-group. */
INLINE void copy_box(local uchar *memory, uint to, const MapFields *fields, global const input_t *tensor, Corner corner, BoxForm form) {
    const uint item = (uint)get_local_id(0) % 128, bytes = form.vector * CELL_BYTES, per_line = form.line_bytes / bytes;
    uint at[5] = {corner.at[0] + item % per_line * form.vector};
    wrapping_t start = at[0];
    UNROLL for (int d = 1; d < 5; d++) {
        at[d] = corner.at[d] + line_coordinate(fields, form, item / per_line, d);
        start += (int)at[d] * (wrapping_t)(fields->stride[d - 1] / CELL_BYTES);
    }
    UNROLL for (uint line = 0; line < form.lines; line += 128 / per_line) {
        wrapping_t offset = start;
        bool present = at[0] < fields->size[0];
        UNROLL for (int d = 1; d < 5; d++) {
            const uint further = line_coordinate(fields, form, line, d);
            if (form.first <= d && d <= form.last) present &= at[d] + further < fields->size[d];
            offset += further * (wrapping_t)(fields->stride[d - 1] / CELL_BYTES);
        }
        const uint skipped = swizzle(line * form.line_bytes, form.line_bytes);
        const uint place = (swizzle(item * bytes, form.line_bytes) ^ skipped % 1024) + skipped / 1024 * 1024;
        local input_t *cells = (local input_t *)(memory + to + place);
        global const input_t *from = (global const input_t *)((size_t)(tensor + fields->offset) + (size_t)offset * CELL_BYTES);
#if EMULATED
        for (int i = 0; i < form.vector; i++)
            cells[i] = !present || at[0] + i >= fields->size[0] ? 0 : CELL_BYTES == 4 ? round_to_tf32(from[i]) : from[i];
#else
        start_copy(cells, from, form.vector, present);
#endif
    }
}
