/* A worker in name only: it takes argv[0] as its title, holds HOLD_MIB of memory, and sleeps.
 * With BUSY=1 its size changes every second, as a working actor's does.
 * With PHASE_MIB it takes that much for one second in three, in a call that its title names. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

static char *hold(size_t size) {
    char *block = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return size ? memset(block, 1, size) : block;
}

static void go_through_phases(char *title, size_t size) {
    /* The title arrives as "ray::Class.step". Between calls it ends at the dot. */
    for (char *dot = strrchr(title, '.');; *dot = '.') {
        prctl(PR_SET_NAME, title);
        char *block = hold(size);
        sleep(1);
        munmap(block, size);
        *dot = 0;
        prctl(PR_SET_NAME, title);
        sleep(2);
    }
}

int main(int argc, char **argv) {
    prctl(PR_SET_NAME, argv[0]);
    hold((size_t)atoi(getenv("HOLD_MIB")) << 20);
    size_t phase = (size_t)atoi(getenv("PHASE_MIB")) << 20;
    if (phase) go_through_phases(argv[0], phase);
    for (size_t second = 0; atoi(getenv("BUSY")); second++) {
        size_t size = 4096 * (1 + second % 17);
        char *block = hold(size);
        sleep(1);
        munmap(block, size);
    }
    return pause();
}
