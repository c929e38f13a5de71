/* What the depthwise kernels on tensor cores share: who takes which cells, and how they arrive.
 *
 * A tile is a strip of rows of one image. The tiles stand side by side in one long row, with their
 * padding between them, so that any width fills the instructions. A work-group takes PIXELS
 * positions of that row and an octet of channels for each warp, and rolls down.
 * Each turn reads DOWN rows of the source from a ring in local memory, and begins UP rows of the grid.
 *
 * INPUT, RESULT    element types; PTX_INPUT names the first in PTX
 * TAPS, UP, DOWN   on both axes
 * LEAD_Y, LEAD_X   cell i of a tile meets position j through tap i * UP - j * DOWN - LEAD
 * SLOTS            turns in the ring
 * EMULATED         1 to use the primitives' portable twins
 */

#include "common/divisor.cl"

#if EMULATED
#define EACH(i, count) _Pragma("nounroll") for (int i = 0; i < (count); i++)
#else
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#endif
#define ROLLED _Pragma("unroll 1")
#define GROUP_KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define OCTETS (GROUP / 32)
#define ITEM ((uint)get_local_id(0))

#define SPAN_OF(positions, lead) ((((positions) - 1) * DOWN + (lead) + TAPS - 1) / UP + 1)
#define AGES ((SPAN_OF(UP, LEAD_Y) + DOWN - 1) / DOWN) /* turns that meet one row of the grid */
#define AT_ONCE (GROUP / OCTETS)                       /* pixels that a work-group moves */
#define PASSES(pixels) (((pixels) + AT_ONCE - 1) / AT_ONCE)

/* A row in local memory is [pixel][octet], as the copies need. The octets of each 128 bytes are
 * permuted, so that one octet of eight pixels lies in all banks. That repeats every 16 pixels. */
#define ROW_OF(pixels) (((pixels) * OCTETS + 7) / 8 * 8)
#define PLACE(pixel, octet, down) permuted((pixel) * OCTETS + (octet), down)

INLINE uint permuted(uint place, int down) {
    const uint line = place / 8;
    return place ^ (down == 1 ? line % OCTETS : (line & 1) | (line >> 1 & 2) | (line << 1 & 4));
}

typedef STORAGE(RESULT) result_t;

INLINE float widened(uint pair, int high) {
    const ushort cell = pair >> 16 * high;
    return DECODE(INPUT, &cell);
}

/* A tensor, whose channels are neighbours. */
typedef struct {
    int offset, image, row, column; /* strides */
    int rows, columns;
    int first_row, first_column, strip_rows; /* of the first tile; between two strips */
    Divisor pitch;                           /* between two tiles in the long row */
} Plane;

typedef struct {
    Plane source, grid;
    int filter, filter_channel, filter_row, filter_column; /* an offset and strides */
    Divisor strips, blocks; /* of an image; of channels, which is a work-group's lowest digit */
    int tiles, channels;
    int first_turn, turns; /* those before the first have only padding to read */
    uint zero;             /* which the compiler cannot know */
    int steps, part_stride; /* of a weight gradient */
} Job;

/* A pixel of the long row, in the first turn. One that does not exist lies far above the image. */
typedef struct {
    uint offset;
    int row, column;
} Pixel;

INLINE Pixel pixel_at(const Job *job, const Plane *plane, int place, int channel) {
    Pixel pixel;
    pixel.column = take_digit(&place, plane->pitch) + plane->first_column;
    const bool exists = place < job->tiles && (uint)pixel.column < plane->columns && channel < job->channels;
    const int row = take_digit(&place, job->strips) * plane->strip_rows + plane->first_row;
    pixel.offset = plane->offset + channel + place * (uint)plane->image + row * (uint)plane->row +
                   pixel.column * (uint)plane->column;
    pixel.row = exists ? row : INT_MIN / 2;
    return pixel;
}

#define HAS_ROW(plane, pixel, later) ((uint)((pixel).row + (later)) < (uint)(plane).rows)
#define OFFSET(plane, pixel, later) ((pixel).offset + (later) * (uint)(plane).row)

#if EMULATED

INLINE void start_copy(local uint4 *to, global const ushort *from, bool is_present) {
    *to = is_present ? *(global const uint4 *)from : (uint4)0;
}
#define END_COPIES
#define AWAIT_COPIES(turns_left)

#else

#define LOCAL_ADDRESS(pointer) ((uint)(size_t)(pointer))

/* Another work-group will soon want the rest of the line. */
INLINE void start_copy(local uint4 *to, global const ushort *from, bool is_present) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p; }"
                 :: "r"(LOCAL_ADDRESS(to)), "l"(from), "r"((uint)is_present));
}
#define END_COPIES asm volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_COPIES(turns_left) asm volatile("cp.async.wait_group %0;" :: "n"(turns_left) : "memory")

/* Adds a 16 x 16 by 16 x 8 product to four sums. */
INLINE void multiply(float *sums, uint4 left, uint2 right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_INPUT "." PTX_INPUT ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right.x), "r"(right.y));
}

#endif

/* Declares `name`: the pixels that a work-item moves, of `count` from `first` on. */
#define MOVED_PIXELS(name, plane, first, count) \
    Pixel name[PASSES(count)]; \
    EACH(pass, PASSES(count)) \
        name[pass] = pixel_at(job, &(plane), (first) + pass * AT_ONCE + ITEM / OCTETS, first_channel + ITEM % OCTETS * 8)

#define COPY_ROW(to, tensor, plane, pixels, count, down, later, is_wanted) \
    EACH(pass, PASSES(count)) if ((pass + 1) * AT_ONCE <= (count) || pass * AT_ONCE + ITEM / OCTETS < (count)) \
        start_copy((to) + permuted(ITEM, down) + pass * GROUP, tensor + OFFSET(plane, pixels[pass], later), \
                   HAS_ROW(plane, pixels[pass], later) & (is_wanted));

#define COPY_SOURCE \
    EACH(fresh, DOWN) \
        COPY_ROW(slot + fresh * ROW_OF(SPAN), source, job->source, cells, SPAN, DOWN, next * DOWN + fresh, next < job->turns)

/* `fill` starts the copies of turn `next` into `slot`, and `use` reads a `turn` from it. `meanwhile`
 * runs once, while the first rows are on their way. */
#define EACH_TURN(begin, end, fill, meanwhile, use) \
    local uint4 *slot = ring; \
    EACH(early, SLOTS - 1) { \
        const int next = (begin) + early; \
        fill \
        END_COPIES; \
        slot += SLOT; \
    } \
    meanwhile \
    ROLLED for (int turn = (begin), slots_after = 0; turn < (end); turn++) { \
        AWAIT_COPIES(SLOTS - 2); \
        barrier(CLK_LOCAL_MEM_FENCE); \
        const int next = turn + SLOTS - 1; \
        fill \
        END_COPIES; \
        slot += slots_after ? SLOT : (1 - SLOTS) * SLOT; \
        slots_after = slots_after ? slots_after - 1 : SLOTS - 1; \
        use \
    } \
    AWAIT_COPIES(0);
