/* Ends a tile whose chain reads only tensors of the result's type, layout and alignment.
 *
 * They are loaded 16 bytes at a time, as the result is stored. Cell by cell takes several times longer.
 */

#include "gemm/nvidia/wgmma/sums.cl"

/* Each is 32 columns of one of a lane's two rows. */
#define SLOTS (COLUMNS / 16)

/* How many have been asked for when `slot` is stored. Each store frees the registers for more. */
INLINE int loaded_by(int slot) {
    const int fitting = (2 * slot + (SUMS > 96 ? 2 : 4)) / CHAIN_OPERANDS;
    return slot < 0 ? 0 : fitting > slot ? fitting : slot + 1;
}

#define OPERAND_CELLS(i) (epilogue->operand##i + (epilogue->layout.operand[i] - epilogue->layout.result + start))
#define SLOT_OFFSET(at, slot) ((at)->rows[(slot) % 2].offset + (at)->columns[0].offset + (slot) / 2 * 32)
#define SLOT_COUNT(at, slot) (((at)->rows[(slot) % 2].count ? (at)->columns[0].count : 0) - (slot) / 2 * 32)

#define PREFETCH_OPERAND(n, i, T, alike) prefetch_line(OPERAND_CELLS(i) + offset);
#define LOAD_SLOT(n, i, T, alike) slots[j][i] = load_quad_slots(OPERAND_CELLS(i) + SLOT_OFFSET(at, j), SLOT_COUNT(at, j));
#define PASS_CELL(n, i, T, alike) , e ? widen_pair(pairs[i][k]).y : widen_pair(pairs[i][k]).x

INLINE void prefetch_line(global const ushort *cell) {
#if !EMULATED
    asm volatile("prefetch.global.L2 [%0];" :: "l"(cell));
#endif
}

/* As a tile starts, since few registers are free to hide the memory's latency at its end. */
INLINE void prefetch_operands(const Epilogue *epilogue, long start, const Cells *at) {
    const int column = get_local_id(0) % 4 * 64;
    UNROLL for (int h = 0; h < 2; h++) {
        const offset_t offset = SLOT_OFFSET(at, h) + column;
        if (column < min(SLOT_COUNT(at, h), COLUMNS)) { EACH_OPERAND(PREFETCH_OPERAND, 1) }
    }
}

INLINE void load_slot(const Epilogue *epilogue, long start, const Cells *at, uint4 slots[SLOTS][CHAIN_OPERANDS], int j) {
    EACH_OPERAND(LOAD_SLOT, 1)
}

INLINE void store_slot(
    const Epilogue *epilogue, global ushort *result, long start, const Cells *at, float *sums, uint4 slots[SLOTS][CHAIN_OPERANDS], int slot) {
    if (slot >= SLOTS) return;
    UNROLL for (int more = 0; more < 4; more++) {
        const int j = loaded_by(slot - 1) + more;
        if (j < loaded_by(slot) && j < SLOTS) load_slot(epilogue, start, at, slots, j);
    }
    uint pairs[CHAIN_OPERANDS][4], rounded[4];
    UNROLL for (int i = 0; i < CHAIN_OPERANDS; i++) {
        const uint4 traded = trade_in_quad(slots[slot][i]);
        pairs[i][0] = traded.x, pairs[i][1] = traded.y, pairs[i][2] = traded.z, pairs[i][3] = traded.w;
    }
    UNROLL for (int k = 0; k < 4; k++) {
        float *s = sums + slot / 2 * 16 + 4 * k + slot % 2 * 2;
        UNROLL for (int e = 0; e < 2; e++) s[e] = chain_1(s[e] EACH_OPERAND(PASS_CELL, 1), CHAIN_WORDS(epilogue));
        rounded[k] = round_pair(s[0], s[1]);
    }
    EACH_QUAD_SLOT(i) store_quad_slot(result + start + SLOT_OFFSET(at, slot) + 8 * i, 8 * i < SLOT_COUNT(at, slot), rounded, i);
}

/* A compiler may refuse to unroll a loop this long, and the sums would leave their registers. */
#define STORE_SLOT(slot) store_slot(epilogue, result, start, at, sums, slots, slot)
#define STORE_FOUR(first) STORE_SLOT(first), STORE_SLOT(first + 1), STORE_SLOT(first + 2), STORE_SLOT(first + 3)

INLINE void store_with_operands(const Epilogue *epilogue, global ushort *result, long start, const Cells *at, float *sums) {
    if (epilogue->flags.relu) EACH_SUM sums[i] = sums[i] < 0 ? 0 : sums[i];
    uint4 slots[SLOTS][CHAIN_OPERANDS];
#if EMULATED
    _Pragma("unroll 1") for (int slot = 0; slot < SLOTS; slot++) STORE_SLOT(slot);
#else
    STORE_FOUR(0), STORE_FOUR(4), STORE_FOUR(8), STORE_FOUR(12);
#endif
}
