/* What the kernels that visit a convolution's windows one by one share.
 *
 * WIDTH   cells in a packet
 * GROUP   work-items in a group. With 1, packets need no alignment
 */

#include "common/walk.cl"

/* An image of lower rank has the last of the three axes. */
typedef struct {
    long offset, outer, group, channel, axis[3];
} View;

#if GROUP > 1
#define READ_PACKET(T, p) PACKET_AT(T, WIDTH, p)
#define WRITE_PACKET(T, p, packet) PACKET_AT(T, WIDTH, p) = packet
#else
#define READ_PACKET(T, p) PASTE(vload, WIDTH)(0, p)
#define WRITE_PACKET(T, p, packet) PASTE(vstore, WIDTH)(packet, 0, p)
#endif
