/* Sixteen bytes that one work-group writes and another reads in the same launch. A counter must
 * order the two.
 *
 * EMULATED 1 for OpenCL C in place of PTX
 */

#if EMULATED

INLINE void publish(global uint4 *to, uint4 value) {
    const uint words[4] = {value.x, value.y, value.z, value.w};
    for (int i = 0; i < 4; i++) atomic_xchg((global uint *)to + i, words[i]);
}
INLINE uint4 read_published(global uint4 *from) {
    global uint *words = (global uint *)from;
    return (uint4)(atomic_or(words, 0), atomic_or(words + 1, 0), atomic_or(words + 2, 0), atomic_or(words + 3, 0));
}

#else

INLINE void publish(global uint4 *to, uint4 value) { *to = value; }
INLINE uint4 read_published(global uint4 *from) {
    uint x, y, z, w;
    asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "l"(from) : "memory");
    return (uint4)(x, y, z, w);
}

#endif
