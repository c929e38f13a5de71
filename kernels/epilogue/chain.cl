/* The chain of epilogue.cl: finds its operands' cells from an offset in the result, and calls the
 * rendered expression, `chain_n`. So a kernel needs to know nothing about the operands. */

#define APPLY_CHAIN(epilogue, n, EACH, value, at, step, count) \
    EACH value = PASTE(apply_chain_, n)(epilogue, value, at, step, count);

#if CHAIN_NUMBERS
#define CHAIN_WORDS(epilogue) (epilogue)->numbers.word
#else
#define CHAIN_WORDS(epilogue) 0
#endif

#if !CHAIN_OPERANDS

#define DEFINE_CHAIN(n) \
    INLINE EPILOGUE_LANES(n) apply_chain_##n(const Epilogue *epilogue, EPILOGUE_LANES(n) sums, \
                                             long at, long step, int count) { \
        return chain_##n(sums, CHAIN_WORDS(epilogue)); \
    }
DEFINE_CHAIN(1)
CHAIN_VECTORS(DEFINE_CHAIN)

#else

typedef CHAIN_OFFSET chain_offset_t;

/* For each operand, the offset of the first lane's cell and the step to the next one's. */
typedef struct {
    chain_offset_t first[CHAIN_OPERANDS], step[CHAIN_OPERANDS];
    bool is_even; /* no lane passes the end of a digit, so the steps hold for all */
} ChainCells;

INLINE chain_offset_t take_chain_digit(chain_offset_t *offset, const ChainDigit *digit) {
    const chain_offset_t value =
        sizeof(chain_offset_t) > 4 ? *offset / digit->result : divide(*offset, digit->by_result);
    *offset -= value * (chain_offset_t)digit->result;
    return value;
}

#define IS_ALIKE(n, i, T, alike) &&alike
#define START_OPERAND(n, i, T, alike) \
    cells.first[i] = (chain_offset_t)layout->operand[i] + (alike ? at : 0); \
    cells.step[i] = alike ? step : 0;
#define ADVANCE_OPERAND(n, i, T, alike) \
    if (!alike) { \
        cells.first[i] += value * (chain_offset_t)digit->operand[i]; \
        cells.step[i] += change * (chain_offset_t)digit->operand[i]; \
    }

INLINE ChainCells chain_cells(const ChainLayout *layout, chain_offset_t at, chain_offset_t step, int lanes) {
    ChainCells cells;
    at -= (chain_offset_t)layout->result;
    EACH_OPERAND(START_OPERAND, 1)
    cells.is_even = true;
    if (1 EACH_OPERAND(IS_ALIKE, 1)) return cells;
    _Pragma("unroll") for (int d = 0; d < CHAIN_DIGITS; d++) {
        const ChainDigit *digit = layout->digit + d;
        /* Channels that only pad the result repeat the last one. */
        const chain_offset_t value = min(take_chain_digit(&at, digit), (chain_offset_t)(digit->count - 1));
        const chain_offset_t change = take_chain_digit(&step, digit);
        cells.is_even &= value + (lanes - 1L) * change < digit->count;
        EACH_OPERAND(ADVANCE_OPERAND, 1)
    }
    cells.is_even &= step == 0;
    return cells;
}

#define LOAD_OPERAND(n, i, T, alike) , LOAD(T, epilogue->operand##i + cells.first[i])

/* An absent cell takes the first one's operands, so that no load is conditional. */
INLINE EPILOGUE_LANES(1) apply_chain_1(const Epilogue *epilogue, EPILOGUE_LANES(1) sum, long at, long step, int count) {
    const ChainCells cells = chain_cells(&epilogue->layout, count > 0 ? at : epilogue->layout.result, 0, 1);
    return chain_1(sum EACH_OPERAND(LOAD_OPERAND, 1), CHAIN_WORDS(epilogue));
}

/* A copy in each caller would slow a CPU's build. PoCL drops `noinline`, but heeds `used`. */
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
static __attribute__((noinline, used))
#else
INLINE
#endif
void apply_chain_by_lane(const Epilogue *epilogue, EPILOGUE_LANES(1) *sums, long at, long step, int count) {
    _Pragma("unroll 1") for (int lane = 0; lane < count; lane++)
        sums[lane] = apply_chain_1(epilogue, sums[lane], at + lane * step, 0, 1);
}

#define LANES_OF(type, n) union { VECTOR(type, n) whole; type lane[n]; }
#define GATHER_OPERAND(n, i, T, alike) \
    global const STORAGE(T) *cells##i = epilogue->operand##i + cells.first[i]; \
    LANES_OF(ACCUMULATOR(T), n) lanes##i; \
    if (cells.step[i] == 1) lanes##i.whole = LOAD_VECTOR(T, n, cells##i); \
    else if (cells.step[i] == 0) lanes##i.whole = LOAD(T, cells##i); \
    else _Pragma("unroll") for (int lane = 0; lane < n; lane++) \
        lanes##i.lane[lane] = LOAD(T, cells##i + lane * cells.step[i]);
#define PASS_OPERAND(n, i, T, alike) , lanes##i.whole
#define DEFINE_CHAIN(n) \
    INLINE EPILOGUE_LANES(n) apply_chain_##n(const Epilogue *epilogue, EPILOGUE_LANES(n) sums, \
                                             long at, long step, int count) { \
        const ChainCells cells = chain_cells(&epilogue->layout, at, step, n); \
        if (count < n || !cells.is_even) { \
            LANES_OF(ACCUMULATOR(RESULT), n) uneven = {sums}; \
            apply_chain_by_lane(epilogue, uneven.lane, at, step, count); \
            return uneven.whole; \
        } \
        EACH_OPERAND(GATHER_OPERAND, n) \
        return chain_##n(sums EACH_OPERAND(PASS_OPERAND, n), CHAIN_WORDS(epilogue)); \
    }
CHAIN_VECTORS(DEFINE_CHAIN)

#endif
