/* The implicit GEMM on Hopper for float32 operands in any layout, in full precision or as TF32.
 *
 * `pack_pieces` has rewritten the other operand as the tensor cores want it. The image reaches them
 * through registers, where it is split or rounded. Work-groups stay resident and take tiles in turn.
 * One warp-group of producers keeps a ring of stages full, and one of consumers takes each 64 rows.
 * Takes the parameters of staged.cl with DEPTH 32, of warp_sums.cl, warp_group.cl and pieces.cl, and:
 *
 * STAGES               steps in local memory
 * BALANCED             1 if each work-group takes an equal run of all the tiles' steps
 * CONSUMER_REGISTERS   if not 0, the producers keep only PRODUCER_REGISTERS to reach this
 */

#include "gemm/nvidia/warp_sums.cl"
#include "gemm/nvidia/float32/image.cl"
#include "gemm/nvidia/ring.cl"

#define CONSUMERS (ROWS / 64)
#define UNROLLED_STEPS (PIECES > 1 && !EMULATED ? 2 : 1)
#define PIECE_BYTES (COLUMNS * LINE_BYTES)
#define OTHER_BYTES (PIECES * PIECE_BYTES)

#if EMULATED

INLINE float8 widen_piece(const uint *words) {
#if PIECES == 1
    return as_float8(vload8(0, words));
#else
    return as_float8(convert_uint8(as_ushort8(vload4(0, words))) << 16);
#endif
}

INLINE void multiply_step(float *sums, local const float *image, int row, local const uchar *other, int consumer) {
    float8 rows[4][2][PIECES];
    for (int q = 0; q < 4; q++) {
        float values[2][8];
        uint words[PIECES][WORDS];
        read_rows(image, row, q, values);
        for (int h = 0; h < 2; h++) {
            make_pieces(values[h], words);
            for (int a = 0; a < PIECES; a++) rows[q][h][a] = widen_piece(words[a]);
        }
    }
    for (int i = 0; i < SUMS; i += 1 + i % 2 * 2) { /* those of the first row */
        float8 products[2][2] = {0}; /* for each row, the small ones and the large */
        for (int b = 0; b < PIECES; b++) {
            uint words[4][WORDS];
            for (int w = 0; w < WORDS; w++) {
                const uint4 lanes = *(local const uint4 *)(other + swizzle(b * PIECE_BYTES + SUM_COLUMN(i) * LINE_BYTES + 16 * w, LINE_BYTES));
                words[0][w] = lanes.x, words[1][w] = lanes.y, words[2][w] = lanes.z, words[3][w] = lanes.w;
            }
            for (int q = 0; q < 4; q++) {
                const float8 column = widen_piece(words[q]);
                for (int a = 0; a + b < PIECES; a++)
                    products[0][!(a + b)] += rows[q][0][a] * column, products[1][!(a + b)] += rows[q][1][a] * column;
            }
        }
        for (int j = 0; j < 4; j++) {
            const float4 four = products[j / 2][j % 2].lo + products[j / 2][j % 2].hi;
            sums[i + j / 2 * 2] += four.x + four.y + four.z + four.w;
        }
    }
}

#else

/* Starts adding one piece of the two rows times one piece of every column. */
INLINE void multiply_pieces(float *sums, const uint *low, const uint *high, local const uchar *columns) {
    UNROLL for (int slice = 0; slice < WORDS / 2; slice++) {
#if PIECES == 1
#define MULTIPLY(operands) "k8.f32.tf32.tf32 " operands ", 1, 1, 1;"
#else
#define MULTIPLY(operands) "k16.f32.bf16.bf16 " operands ", 1, 1, 1, 0;"
#endif
        asm volatile(DEFERRED("wgmma.mma_async.sync.aligned.m64n" TEXT(WIDTH) MULTIPLY("{" SUM_REGISTERS "}, " OPERAND_REGISTERS))
                     : SUM_OPERANDS(sums)
                     : "r"(low[2 * slice]), "r"(high[2 * slice]), "r"(low[2 * slice + 1]), "r"(high[2 * slice + 1]),
                       "l"(operand_descriptor(LOCAL_ADDRESS(columns), LINE_BYTES, false, slice)));
    }
}

/* Consumers take turns at the tensor cores, so that one adds and splits while another multiplies. */
#define TAKES_TURNS (PIECES > 1 && CONSUMERS > 1)
INLINE void await_turn(int consumer) {
    if (TAKES_TURNS) meet(2 + consumer, 256);
}
INLINE void pass_turn(int consumer) {
    if (TAKES_TURNS) asm volatile("bar.arrive %0, 256;" :: "r"(consumer + 1 == CONSUMERS ? 2 : 3 + consumer) : "memory");
}

INLINE void pin_words(const uint *low, const uint *high) {
    UNROLL for (int i = 0; i < WORDS; i++) asm volatile("" :: "r"(low[i]), "r"(high[i]));
}

INLINE void multiply_step(float *sums, local const float *image, int row, local const uchar *other, int consumer) {
    float values[2][8];
    uint words[2][PIECES][WORDS];
    read_rows(image, row, get_local_id(0) % 4, values);
    pin_sums(sums);
#if PIECES == 1
    UNROLL for (int h = 0; h < 2; h++) make_pieces(values[h], words[h]);
    pin_words(words[0][0], words[1][0]);
    begin_multiplies();
#else
    UNROLL for (int i = 0; i < 16; i++) values[i / 8][i % 8] *= PIECE_SCALE;
    UNROLL for (int a = 0; a < PIECES; a++) {
        UNROLL for (int h = 0; h < 2; h++) take_piece(values[h], words[h][a]);
        pin_words(words[0][a], words[1][a]);
        if (a == 0) await_turn(consumer);
        begin_multiplies();
        UNROLL for (int b = PIECES - 1 - a; b >= (a == 0); b--) multiply_pieces(sums, words[0][a], words[1][a], other + b * PIECE_BYTES);
    }
    pass_turn(consumer);
#endif
    /* The largest comes last, as the tensor cores truncate whatever they add to a larger sum. */
    multiply_pieces(sums, words[0][0], words[1][0], other);
    commit_multiplies();
    AWAIT_MULTIPLIES(0);
    pin_sums(sums);
}

#endif

/* This lane's sums by plain multiply-adds. Pieces turn an infinity into NaN, and overflow early. */
INLINE void sum_plainly(float *sums, float *totals, const Geometry *g, const Tiling *tiling, const Tile *tile, int row) {
    Place rows[2];
    UNROLL for (int h = 0; h < 2; h++) rows[h] = masked_row(place_row(g, tiling, &tile->phase, tile->first_row + row + h * ROW_STEP));
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = totals[i] = 0;
    _Pragma("unroll 1") for (int depth = 0; depth < tile->steps * DEPTH; depth++) {
        const Places at = masked_depth(place_depth(g, tiling, &tile->phase, tile->first_depth + depth));
        if (!at.present) break;
        float cells[2];
        UNROLL for (int h = 0; h < 2; h++) {
            const Source from = image_cell(g, tile, rows[h], at.image);
            cells[h] = from.present ? *from.address : 0;
        }
        int first_column = tile->first_column;
#if !EMULATED
        asm volatile("" : "+r"(first_column)); /* or every column's offset would be kept in a register */
#endif
        UNROLL for (int i = 0; i < SUMS; i++) {
            const int column = min(first_column + SUM_COLUMN(i), g->features - 1);
            sums[i] = fma(cells[i / 2 % 2], *address_of(tile->other, at.other.offset, column * OTHER_COLUMN_STRIDE(g)), sums[i]);
        }
        if (depth % DEPTH == DEPTH - 1) bank_sums(sums, totals, SUMS, false);
    }
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] += totals[i];
}

INLINE void copy_other(
    local uchar *to, global const uchar *packed, const Packing *packing, const Geometry *g, const Tile *tile, int step, uint arrival) {
    packed += packed_offset(packing, tile->phase_index * g->groups + tile->group, tile->first_depth / DEPTH + step, tile->first_column);
    UNROLL for (int piece = 0; piece < PIECES; piece++)
        copy_bytes(to + piece * PIECE_BYTES, packed + piece * packed_piece_bytes(packing), PIECE_BYTES, arrival);
}

#define FULL(stage) (LOCAL_ADDRESS(barriers) + 8 * (stage))
#define FREE(stage) FULL(STAGES + (stage))

typedef struct {
    int tile_count; /* with each of its parts */
    int run_steps;  /* of a work-group, if BALANCED; at least those of a tile */
    Divisor tile_steps;
} Schedule;

#if BALANCED

/* A run ends within a tile at most once, so each tile has two parts. The second may be empty. */
INLINE int first_part(const Schedule *schedule, int work_group) {
    int tile = work_group * schedule->run_steps;
    const int step = take_digit(&tile, schedule->tile_steps);
    return min(2 * tile + (step > 0), schedule->tile_count);
}

INLINE Tile cut_to_run(Tile tile, const Schedule *schedule, int part) {
    const int steps = schedule->tile_steps.value, start = (int)get_group_id(0) * schedule->run_steps - part / 2 * steps;
    const int first = part % 2 == 0 ? 0 : start > 0 ? start : steps;
    tile.first_depth = first * DEPTH;
    tile.steps = min(start + schedule->run_steps, steps) - first;
    return tile;
}

#define EACH_TILE for (int index = first_part(&schedule, get_group_id(0)); index < first_part(&schedule, get_group_id(0) + 1); index++)
#define LOCATE_TILE() \
    cut_to_run(locate_tile(&geometry, &tiling, index / 2 + index % 2 * (schedule.tile_count / 2), image, other, result), &schedule, index)

#else

#define EACH_TILE for (int index = get_group_id(0); index < schedule.tile_count; index += get_num_groups(0))
#define LOCATE_TILE() locate_tile(&geometry, &tiling, index, image, other, result)

#endif

kernel WORK_GROUP_SIZE(THREADS) void float32_gemm(
    GEMM_PARAMETERS, const Tiling tiling, global const uchar *restrict packed, const Packing packing, const Schedule schedule) {
    local uchar others[STAGES][OTHER_BYTES] __attribute__((aligned(1024)));
    local float images[STAGES][IMAGE_CELLS] __attribute__((aligned(16)));
    local ImagePlaces places;
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    const uint item = get_local_id(0) % PRODUCERS;
#if EMULATED
    const int warp = get_local_id(0) / 32;
#else
    local ulong barriers[2 * STAGES];
    const int warp = from_first_lane(get_local_id(0) / 32);
    if (get_local_id(0) == 0) {
        UNROLL for (int i = 0; i < STAGES; i++) init_barrier(FULL(i), PRODUCERS + 1), init_barrier(FREE(i), 4 * CONSUMERS);
        publish_local_writes();
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (warp >= 4 * CONSUMERS) {
#if CONSUMER_REGISTERS
        GIVE_REGISTERS(PRODUCER_REGISTERS);
#endif
        Ring ring = {0, 1};
        EACH_TILE {
            const Tile tile = LOCATE_TILE();
            _Pragma("unroll 1") for (int step = 0; step < tile.steps; step++, ring = advance(ring)) {
                if (step % DECODED_STEPS == 0) {
                    meet(1, PRODUCERS);
                    decode_places(&places, &geometry, &tiling, &tile, step, item);
                    meet(1, PRODUCERS);
                }
                await_barrier(FREE(ring.stage), ring.lap);
                if (warp == 4 * CONSUMERS && elect_one_lane()) {
                    arrive_expecting(FULL(ring.stage), OTHER_BYTES);
                    copy_other(others[ring.stage], packed, &packing, &geometry, &tile, step, FULL(ring.stage));
                }
                copy_image(images[ring.stage], &places, &geometry, &tile, step, item);
                arrive_after_copies(FULL(ring.stage));
            }
        }
        commit_copies();
        AWAIT_COPIES(0);
        return;
    }
#if CONSUMER_REGISTERS
    TAKE_REGISTERS(CONSUMER_REGISTERS);
#endif
    if (warp / 4 == CONSUMERS - 1) pass_turn(CONSUMERS - 1);
#endif

    const int row = 16 * warp + SUM_ROW(0);
    Ring ring = {0, 0};
    EACH_TILE {
        const Tile tile = LOCATE_TILE();
        float sums[SUMS], totals[SUMS];
        UNROLL for (int i = 0; i < SUMS; i++) sums[i] = totals[i] = 0;
        /* Two steps at a time let the totals go to other registers and back, without being copied. */
        _Pragma("unroll 1") for (int step = 0; step < tile.steps;) UNROLL for (int i = 0; i < UNROLLED_STEPS; i++) {
            if (i && step == tile.steps) break;
#if EMULATED
            barrier(CLK_LOCAL_MEM_FENCE);
            if (warp < 4 && step % DECODED_STEPS == 0) decode_places(&places, &geometry, &tiling, &tile, step, item);
            barrier(CLK_LOCAL_MEM_FENCE);
            copy_other(others[ring.stage], packed, &packing, &geometry, &tile, step, 0);
            if (warp < 4) copy_image(images[ring.stage], &places, &geometry, &tile, step, item);
            barrier(CLK_LOCAL_MEM_FENCE);
#else
            await_barrier(FULL(ring.stage), ring.lap);
#endif
            multiply_step(sums, images[ring.stage], row, others[ring.stage], warp / 4);
#if !EMULATED
            if (get_local_id(0) % 32 == 0) arrive(FREE(ring.stage));
#endif
            /* Each step's sum moves to the totals. What that rounds away starts the next one. */
            if (PIECES > 1) UNROLL for (int i = 0; i < SUMS; i++) {
                const float total = totals[i] + sums[i];
                sums[i] -= total - totals[i];
                totals[i] = total;
            }
            step++, ring = advance(ring);
        }
        if (PIECES > 1) {
            bool is_sound = true;
            UNROLL for (int i = 0; i < SUMS; i++) {
                is_sound &= fabs(totals[i]) < 0x1p127f;
                sums[i] = totals[i] * PRODUCT_UNSCALE;
            }
            if (!is_sound) sum_plainly(sums, totals, &geometry, &tiling, &tile, row);
        }
        store_sums(&geometry, &tiling, &tile, &epilogue, sums, 16 * warp, 0);
#if !EMULATED
        asm volatile("bar.warp.sync -1;");
#endif
    }
#if !EMULATED
    if (warp < 4) await_turn(0);
#endif
}
