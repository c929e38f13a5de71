// Keeps a queue busy for `steps` dependent steps, while the host enqueues what it wants to time.
// A xorshift never reaches zero from another seed, but the compiler cannot know the seed, so it
// must keep the loop. `never_written` may be null.
kernel void delay(global uint *never_written, uint state, uint steps) {
    for (uint step = 0; step < steps; ++step) {
        state ^= state << 13;
        state ^= state >> 17;
        state ^= state << 5;
    }
    if (state == 0) *never_written = steps;
}
