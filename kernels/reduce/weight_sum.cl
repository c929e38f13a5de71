/* Each work-group sums one cell of a weight gradient over the whole batch. See weight_sum.py.
 *
 * TYPE    element type
 * GROUP   work-items in a group: a power of two
 */

#include "common/sums.cl"
#include "common/windows.cl"


typedef ACCUMULATOR(TYPE) sum_t;

typedef struct {
    Divisor positions;
    int size, taps, stride, dilation, padding;
} Window;

typedef struct {
    View x, y, w;
    Window window[3];
    Divisor pixels; /* positions in one image */
    int batch, groups, channels;
} Job;

INLINE int take_long_digit(long *index, int radix) {
    const int digit = *index % radix;
    *index /= radix;
    return digit;
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void weight_sum(global const STORAGE(TYPE) *restrict x, global const STORAGE(TYPE) *restrict y,
                global STORAGE(TYPE) *restrict w, const Job job) {
    long index = get_group_id(0);
    int origin[3];
    UNROLL for (int axis = 2; axis >= 0; axis--) {
        const int tap = take_long_digit(&index, job.window[axis].taps);
        origin[axis] = tap * job.window[axis].dilation - job.window[axis].padding;
        w += tap * job.w.axis[axis];
    }
    const int channel = take_long_digit(&index, job.channels);
    const int group = take_long_digit(&index, job.groups), item = get_local_id(0);
    x += job.x.offset + group * job.x.group + channel * job.x.channel;
    y += job.y.offset + group * job.y.group + index * job.y.channel;
    w += job.w.offset + group * job.w.group + channel * job.w.channel + index * job.w.outer;

    int image = item, pixel = take_digit(&image, job.pixels);
    sum_t total = 0, block = 0;
    while (image < job.batch) {
        for (int term = 0; term < SHORT_TERMS && image < job.batch; term++) {
            long x_at = image * job.x.outer, y_at = image * job.y.outer;
            bool inside = true;
            int rest = pixel;
            UNROLL for (int axis = 2; axis >= 0; axis--) {
                const int position = take_digit(&rest, job.window[axis].positions);
                const int cell = position * job.window[axis].stride + origin[axis];
                inside &= (uint)cell < (uint)job.window[axis].size;
                x_at += cell * job.x.axis[axis];
                y_at += position * job.y.axis[axis];
            }
            if (inside) block = MULTIPLY_ADD(TYPE, LOAD(TYPE, x + x_at), LOAD(TYPE, y + y_at), block);
            int carry = pixel + GROUP;
            pixel = take_digit(&carry, job.pixels);
            image += carry;
        }
        BANK(sum_t, total, block);
    }

    local sum_t shares[GROUP];
    shares[item] = total;
    for (int half_way = GROUP / 2; half_way > 0; half_way /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < half_way) shares[item] += shares[item + half_way];
    }
    if (item == 0) STORE(TYPE, w, shares[0]);
}
