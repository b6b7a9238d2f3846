/* A worker in name only: it takes argv[0] as its title, holds HOLD_MIB of memory, and sleeps.
 * With BUSY=1 its size changes every second, as a working actor's does. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

static char *hold(size_t size) {
    char *block = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return size ? memset(block, 1, size) : block;
}

int main(int argc, char **argv) {
    prctl(PR_SET_NAME, argv[0]);
    hold((size_t)atoi(getenv("HOLD_MIB")) << 20);
    for (size_t second = 0; atoi(getenv("BUSY")); second++) {
        size_t size = 4096 * (1 + second % 17);
        char *block = hold(size);
        sleep(1);
        munmap(block, size);
    }
    return pause();
}
