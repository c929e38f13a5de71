/* Depthwise forward and backward-data as products with a banded matrix.
 *
 * A product serves one row of the filter and one pair of channels. Each of its 16 rows is a run of
 * four positions. Its terms are the cells that a run meets, in chunks of four, and its columns the
 * run's positions, both for either channel. So lane l holds pixels l and l + 32.
 *
 * MAY_ADD   1 if there may be an addend. Even unused, its instructions would be issued
 */

#include "direct/hopper/ring.cl"
#include "epilogue/epilogue.cl"

#define CHUNKS ((SPAN_OF(4, LEAD_X) + 3) / 4)
#define SPAN ((PIXELS - 4) * DOWN / UP + 4 * CHUNKS)
#define SLOT (DOWN * ROW_OF(SPAN))
#define PAIRS 4 /* of channels, in an octet */

/* A twin holds the registers of all lanes that its sums need. */
#define CELL_LANES (EMULATED ? 4 : 1)
#define BAND_LANES (EMULATED ? 8 : 1)
#define CELL_LANE(i) (EMULATED ? ITEM % 32 / 4 * 4 + (i) : ITEM % 32)
#define BAND_LANE(i) (EMULATED ? ITEM % 4 * 8 + (i) : ITEM % 32)

typedef uint Band[CHUNKS][BAND_LANES];
typedef union {
    uint4 whole;
    uint pair[PAIRS];
} Pairs;
typedef Pairs Cells[CHUNKS][2][CELL_LANES];

INLINE void load_band(Band band, const Job *job, global const ushort *filter, int first_channel, int tap_y) {
    EACH(chunk, CHUNKS) EACH(i, BAND_LANES) {
        const int lane = BAND_LANE(i), odd = lane / 4 % 2;
        const int tap = (4 * chunk + lane % 4) * UP - lane / 8 * DOWN - LEAD_X;
        const uint offset = job->filter + min(first_channel + odd, job->channels - 1) * job->filter_channel +
                            tap_y * job->filter_row + clamp(tap, 0, TAPS - 1) * job->filter_column;
        band[chunk][i] = filter[offset] * ((uint)tap < TAPS ? 1u << 16 * odd : 0);
    }
}

INLINE void load_cells(Cells cells, local const uint4 *row, uint zero) {
    EACH(chunk, CHUNKS) EACH(high, 2) EACH(i, CELL_LANES) {
        const uint lane = CELL_LANE(i), pixel = lane / 4 * (4 * DOWN / UP) + 4 * chunk + lane % 4;
        cells[chunk][high][i].whole = (row + PLACE(pixel, ITEM / 32, DOWN))[high * 32 * DOWN / UP * OCTETS];
        /* A product wants other registers than a load fills. Without this, each would copy them. */
        EACH(pair, PAIRS) cells[chunk][high][i].pair[pair] ^= zero;
    }
}

INLINE void add_band(float sums[4], Cells cells, Band band, int pair) {
#if EMULATED
    EACH(sum, 4) EACH(chunk, CHUNKS) EACH(term, 8) {
        const uint pairs = cells[chunk][sum / 2][term / 2].pair[pair], weights = band[chunk][sum % 2 * 4 + term / 2];
        sums[sum] += widened(pairs, term % 2) * widened(weights, term % 2);
    }
#else
#define HALVES(chunk) cells[chunk][0]->pair[pair], cells[chunk][1]->pair[pair]
    EACH(i, CHUNKS / 2) multiply(sums, (uint4)(HALVES(2 * i), HALVES(2 * i + 1)), (uint2)(*band[2 * i], *band[2 * i + 1]));
    const uint2 last = (uint2)(HALVES(CHUNKS - 1));
    if (CHUNKS % 2)
        asm("mma.sync.aligned.m16n8k8.row.col.f32." PTX_INPUT "." PTX_INPUT ".f32"
            " {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
            : "r"(last.x), "r"(last.y), "r"(*band[CHUNKS - 1]));
#endif
}

/* The band's zeros spread a NaN or an infinity beyond its windows. So each NaN is summed again. */
INLINE float plain_sum(const Job *job, global const ushort *source, global const ushort *filter, int place, int later,
                       int channel) {
    const int column = take_digit(&place, job->grid.pitch);
    const int row = take_digit(&place, job->strips) * job->grid.strip_rows + later;
    source += (uint)(job->source.offset + place * job->source.image + channel);
    float sum = 0;
    ROLLED for (int tap = 0; tap < TAPS * TAPS; tap++) {
        const int y = row * DOWN + tap / TAPS + LEAD_Y, x = column * DOWN + tap % TAPS + LEAD_X;
        const uint cell_y = y / UP + job->source.first_row, cell_x = x / UP + job->source.first_column;
        if (y % UP || x % UP || cell_y >= job->source.rows || cell_x >= job->source.columns) continue;
        const uint weight = job->filter + channel * job->filter_channel + tap / TAPS * job->filter_row +
                            tap % TAPS * job->filter_column;
        sum += LOAD(INPUT, source + cell_y * job->source.row + cell_x * job->source.column) * LOAD(INPUT, filter + weight);
    }
    return sum;
}

#define EACH_SUM EACH(i, 2 * PAIRS)

INLINE void finish(float *sums, global result_t *grid, uint offset, const Epilogue *epilogue, const float *biases) {
    Pairs cells = {0};
    if (epilogue->flags.has_addend) cells.whole = *(global const uint4 *)(epilogue->addend + offset);
    APPLY_EPILOGUE(epilogue, 1, EACH_SUM, sums[i], biases[i], widened(cells.pair[i / 2], i % 2), offset + i, 0, 1);
#if EMULATED
    EACH_SUM STORE(RESULT, grid + offset + i, sums[i]);
#else
    EACH(i, PAIRS) {
        uint pair;
        asm("cvt.rn." PTX_INPUT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(sums[2 * i + 1]), "f"(sums[2 * i]));
        cells.pair[i] = pair;
    }
    *(global uint4 *)(grid + offset) = cells.whole;
#endif
}

/* A warp has too few channels of a pixel to store them well. So ended sums pass through local memory,
 * as [row][pair][warp][lane], to work-items that take the warps' channels side by side. */
#define WARP_PITCH (32 + 8 / OCTETS)
#define ENDED (UP * PAIRS * OCTETS * WARP_PITCH)
#define ENDED_AT(ended, y, pair) (ended)[((y) * PAIRS + (pair)) * OCTETS * WARP_PITCH]

INLINE float4 as_vector(const float sums[4]) { return (float4)(sums[0], sums[1], sums[2], sums[3]); }

#define STORE_ROW(y, later) \
    float4 found[PAIRS]; \
    float probe = 0; \
    const bool has_row[2] = {HAS_ROW(job->grid, positions[0], later), HAS_ROW(job->grid, positions[1], later)}; \
    EACH(pair, PAIRS) { \
        found[pair] = ENDED_AT(taken, y, pair); \
        probe = fma(found[pair].x, found[pair].y, fma(found[pair].z, found[pair].w, probe)); \
    } \
    if (isnan(probe)) { \
        ROLLED for (int i = 0; i < 4 * PAIRS; i++) { \
            local float *sum = (local float *)&ENDED_AT(taken, y, i / 4) + i % 4; \
            if (isnan(*sum) && (has_row[0] + 2 * has_row[1]) >> i / 2 % 2 & 1) \
                *sum = plain_sum(job, source, filter, place + (i & 2) * 16, later, channel + i / 4 * 2 + i % 2); \
        } \
        EACH(pair, PAIRS) found[pair] = ENDED_AT(taken, y, pair); \
    } \
    EACH(high, 2) if (has_row[high]) { \
        float sums[2 * PAIRS]; \
        EACH(pair, PAIRS) { \
            const float2 both = high ? found[pair].hi : found[pair].lo; \
            sums[2 * pair] = both.x, sums[2 * pair + 1] = both.y; \
        } \
        finish(sums, grid, OFFSET(job->grid, positions[high], later), &epilogue, biases); \
    }

/* The sums under way move up a place with their first product, so the loop needs no copies. */
INLINE void add_turn(float aged[AGES][UP][PAIRS][4], local const uint4 *slot, Band bands[TAPS][PAIRS], uint zero) {
    EACH(fresh, DOWN) {
        Cells cells;
        load_cells(cells, slot + fresh * ROW_OF(SPAN), zero);
        EACH(i, AGES) EACH(y, UP) EACH(pair, PAIRS) {
            const int age = AGES - 1 - i, tap = (age * DOWN + fresh) * UP - y * DOWN - LEAD_Y;
            if (!fresh) EACH(sum, 4) aged[age][y][pair][sum] = age ? aged[age - 1][y][pair][sum] : 0;
            if (tap >= 0 && tap < TAPS) add_band(aged[age][y][pair], cells, bands[tap][pair], pair);
        }
    }
}

GROUP_KERNEL depthwise_bands(global const ushort *restrict source, global const ushort *restrict filter,
                             global result_t *restrict grid, EPILOGUE_PARAMETERS, const Job given) {
    local uint4 ring[SLOTS * SLOT];
    local float4 ended[2 * ENDED];
    const Job *job = &given;
    Epilogue epilogue = EPILOGUE_ARGUMENTS;
    epilogue.flags.has_addend &= MAY_ADD;
    int group = get_group_id(0);
    const int first_channel = take_digit(&group, job->blocks) * OCTETS * 8, first = group * PIXELS;
    const int channel = first_channel + ITEM % OCTETS * 2 * PAIRS, place = first + ITEM / OCTETS;
    local float4 *left = ended + ITEM / 32 * WARP_PITCH + ITEM % 32;
    local float4 *taken = ended + ENDED + ITEM % OCTETS * WARP_PITCH + ITEM / OCTETS;
    int swap = ENDED;
    MOVED_PIXELS(cells, job->source, first * DOWN / UP, SPAN);
    Band bands[TAPS][PAIRS];
    float aged[AGES][UP][PAIRS][4], biases[2 * PAIRS];
    Pixel positions[2];
    EACH_TURN(job->first_turn, job->turns + 1, COPY_SOURCE,
        EACH(tap, TAPS) EACH(pair, PAIRS) load_band(bands[tap][pair], job, filter, first_channel + 2 * (ITEM / 32 * PAIRS + pair), tap);
        EACH_SUM biases[i] = epilogue.flags.has_bias && channel < job->channels ? LOAD(RESULT, bias + channel + i) : 0;
        EACH(high, 2) positions[high] = pixel_at(job, &job->grid, place + 32 * high, channel);
        EACH(age, AGES) EACH(y, UP) EACH(pair, PAIRS) EACH(sum, 4) aged[age][y][pair][sum] = 0;,
        add_turn(aged, slot, bands, job->zero);
        EACH(y, UP) EACH(pair, PAIRS) ENDED_AT(left, y, pair) = as_vector(aged[AGES - 1][y][pair]);
        if (turn >= AGES) EACH(y, UP) { STORE_ROW(y, (turn - AGES) * UP + y) }
        left += swap;
        taken -= swap;
        swap = -swap;)
}
