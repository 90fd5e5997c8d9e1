/* Preloaded, it moves the wall clock by the seconds that are in the file OFFSET_FILE. Other clocks stay as they are. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

static int (*real_clock)(clockid_t, struct timespec *);
static volatile int64_t *offset;

int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!real_clock) {
        int file = open(OFFSET_FILE, O_RDONLY);
        offset = mmap(0, sizeof *offset, PROT_READ, MAP_SHARED, file, 0);
        close(file);
        real_clock = dlsym(RTLD_NEXT, "clock_gettime");
    }
    int failed = real_clock(clock, now);
    if (!failed && offset != MAP_FAILED && (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE)) now->tv_sec += *offset;
    return failed;
}

time_t time(time_t *out) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return out ? (*out = now.tv_sec) : now.tv_sec;
}
