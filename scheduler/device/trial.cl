/* A little of each thing that graphconv's kernels need and that some driver lacks. */

typedef struct {
    long offset;
    int counts[3], unused;
} Job;

static inline __attribute__((always_inline)) float term(const Job *job, global const ushort *halves, int i) {
    return vload_half(job->offset + i, (global const half *)halves) * job->counts[i];
}

kernel __attribute__((reqd_work_group_size(1, 1, 1)))
void trial(global const ushort *restrict halves, global const float *absent, global float *result, const Job job) {
    local float4 shared[1];
    float sum = absent ? -1 : 0;
    _Pragma("unroll") for (int i = 0; i < 3; i++) sum += term(&job, halves, i);
    shared[get_local_id(0)] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    *result = shared[0].w;
}
