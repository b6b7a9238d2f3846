/* The file is an array of byte counts. A process owns a slot by holding a POSIX lock on it. The
 * kernel drops that lock however the process ends, and a fork does not inherit it. */
#include "ledger.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define WHOLE_LEDGER LEDGER_SLOTS /* the lock after the last slot's guards all of them */

static pthread_mutex_t threads = PTHREAD_MUTEX_INITIALIZER;
static int file = -1;
static size_t (*slots)[LEDGER_CARDS];
static int own_slot = -1;

static void fail(const char *what) {
    perror(what);
    abort();
}

static size_t setting(const char *variable, size_t otherwise) {
    const char *value = getenv(variable);
    return value ? strtoull(value, NULL, 10) : otherwise;
}

static struct flock lock_on(int slot, short type) {
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = slot, .l_len = 1};
}

static void forget_parent(void) {
    pthread_mutex_init(&threads, NULL);
    own_slot = -1;
}

static void open_ledger(void) {
    const size_t size = LEDGER_SLOTS * sizeof *slots;
    const char *path = getenv("CUDA_STAND_IN_LEDGER");
    file = open(path ? path : "", O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (file < 0 || ftruncate(file, size) != 0)
        fail("CUDA_STAND_IN_LEDGER must name a writable file");
    slots = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (slots == MAP_FAILED)
        fail("cannot map CUDA_STAND_IN_LEDGER");
    pthread_atfork(NULL, NULL, forget_parent);
}

static void enter(void) {
    pthread_mutex_lock(&threads);
    if (file < 0)
        open_ledger();
    struct flock lock = lock_on(WHOLE_LEDGER, F_WRLCK);
    if (TEMP_FAILURE_RETRY(fcntl(file, F_SETLKW, &lock)) != 0)
        fail("cannot lock CUDA_STAND_IN_LEDGER");
}

static void leave(void) {
    struct flock lock = lock_on(WHOLE_LEDGER, F_UNLCK);
    fcntl(file, F_SETLK, &lock);
    pthread_mutex_unlock(&threads);
}

/* Also clears the slots of those that have died. */
static unsigned list_living(int card, struct holder *found) {
    unsigned count = 0;
    for (int slot = 0; slot < LEDGER_SLOTS; slot++) {
        if (!slots[slot][card])
            continue;
        struct flock lock = lock_on(slot, F_WRLCK);
        if (slot == own_slot)
            found[count++] = (struct holder){getpid(), slots[slot][card]};
        else if (fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK)
            found[count++] = (struct holder){lock.l_pid, slots[slot][card]};
        else
            slots[slot][card] = 0;
    }
    return count;
}

static size_t count_free(int card) {
    struct holder found[LEDGER_SLOTS];
    size_t used = 0, capacity = ledger_capacity();
    for (unsigned count = list_living(card, found); count--;)
        used += found[count].bytes;
    return used < capacity ? capacity - used : 0;
}

static bool claim_slot(void) {
    for (int slot = 0; slot < LEDGER_SLOTS; slot++) {
        struct flock lock = lock_on(slot, F_WRLCK);
        if (fcntl(file, F_SETLK, &lock) == 0) {
            own_slot = slot;
            memset(slots[slot], 0, sizeof *slots);
            return true;
        }
    }
    return false;
}

int ledger_cards(void) { return setting("CUDA_STAND_IN_GPUS", 1); }

int ledger_card_of(int device) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    int card = device;
    if (visible) {
        while (device-- && visible)
            visible = (visible = strchr(visible, ',')) ? visible + 1 : NULL;
        if (!visible || (sscanf(visible, "%d", &card) != 1 &&
                         sscanf(visible, "GPU-00000000-0000-0000-0000-%d", &card) != 1))
            return -1;
    }
    return 0 <= card && card < ledger_cards() ? card : -1;
}

size_t ledger_capacity(void) { return setting("CUDA_STAND_IN_CAPACITY_MIB", 80 * 1024) << 20; }

size_t ledger_free_bytes(int card) {
    enter();
    size_t bytes = count_free(card);
    leave();
    return bytes;
}

bool ledger_take(int card, size_t bytes) {
    enter();
    bool fits = own_slot >= 0 || claim_slot();
    if (fits && !slots[own_slot][card]) /* A process pays for its context when it first allocates. */
        slots[own_slot][card] = setting("CUDA_STAND_IN_CONTEXT_MIB", 0) << 20;
    if ((fits = fits && bytes <= count_free(card)))
        slots[own_slot][card] += bytes;
    leave();
    return fits;
}

void ledger_give_back(int card, size_t bytes) {
    enter();
    if (own_slot >= 0)
        slots[own_slot][card] -= bytes;
    leave();
}

unsigned ledger_holders(int card, struct holder found[LEDGER_SLOTS]) {
    enter();
    unsigned count = list_living(card, found);
    leave();
    return count;
}
