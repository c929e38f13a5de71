/* Scans a dense channels-last result, and computes each NaN cell again, directly.
 *
 * RESULT           element type of every tensor
 * WIDTH, PACKETS   cells in a packet, and packets per work-item
 * GROUP            work-items in a group
 */

#include "common/windows.cl"
#include "epilogue/epilogue.cl"

typedef STORAGE(RESULT) cell_t;

/* Tap t of position p reads cell (p * scale + t * dilation + origin) / divisor, if that is whole. */
typedef struct {
    int size, positions, taps, scale, dilation, origin, divisor;
} Reach;

typedef struct {
    View image, filter;
    long offset, packets;
    Reach reach[3];
    int groups, channels, features;
} Job;

INLINE float sum_at(global const cell_t *image, global const cell_t *filter, const Job *job,
                    long index) {
    const int feature = index % job->features, group = index / job->features % job->groups;
    index /= (long)job->features * job->groups;
    int position[3];
    UNROLL for (int a = 2; a >= 0; a--) {
        position[a] = index % job->reach[a].positions;
        index /= job->reach[a].positions;
    }
    image += job->image.offset + index * job->image.outer + group * job->image.group;
    filter += job->filter.offset + feature * job->filter.outer + group * job->filter.group;
    float sum = 0;
    const int taps = job->reach[0].taps * job->reach[1].taps * job->reach[2].taps;
    for (int flat = 0; flat < taps; flat++) {
        long cells = 0, weights = 0;
        int rest = flat;
        bool inside = true;
        UNROLL for (int a = 2; a >= 0; a--) {
            const Reach reach = job->reach[a];
            const int tap = rest % reach.taps;
            const int scaled = position[a] * reach.scale + tap * reach.dilation + reach.origin;
            const int cell = scaled / reach.divisor;
            rest /= reach.taps;
            inside &= scaled >= 0 && cell * reach.divisor == scaled && cell < reach.size;
            cells += cell * job->image.axis[a];
            weights += tap * job->filter.axis[a];
        }
        for (int c = 0; inside && c < job->channels; c++)
            sum = fma(LOAD(RESULT, image + cells + c * job->image.channel),
                      LOAD(RESULT, filter + weights + c * job->filter.channel), sum);
    }
    return sum;
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void recompute_nans(global const cell_t *restrict image, global const cell_t *restrict filter,
                    global cell_t *restrict result, EPILOGUE_PARAMETERS, const Job job) {
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    const long first = (long)get_group_id(0) * (GROUP * PACKETS) + get_local_id(0);
    result += job.offset;
    PACKET(RESULT, WIDTH) packet[PACKETS];
    UNROLL for (int p = 0; p < PACKETS; p++) {
        packet[p].whole = 0;
        if (first + p * GROUP < job.packets)
            packet[p].whole = READ_PACKET(RESULT, result + (first + p * GROUP) * WIDTH);
    }
    uint spoilt = 0;
    UNROLL for (int i = 0; i < PACKETS * WIDTH; i++)
        spoilt |= (uint)isnan(DECODE(RESULT, &packet[i / WIDTH].lane[i % WIDTH])) << i;
    while (spoilt) {
        const int i = 31 - clz(spoilt);
        spoilt ^= 1u << i;
        const long index = (first + i / WIDTH * GROUP) * WIDTH + i % WIDTH;
        float value = sum_at(image, filter, &job, index);
        APPLY_EPILOGUE(&epilogue, 1, , value, LOAD(RESULT, bias + index % ((long)job.groups * job.features)),
                       LOAD(RESULT, addend + job.offset + index), job.offset + index, 0, 1);
        STORE(RESULT, result + index, value);
    }
}
