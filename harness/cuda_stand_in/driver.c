/* libcuda: a context that always exists, and the calls behind PyTorch's expandable segments. */
#include <sys/mman.h>

#include "ledger.h"

enum { SUCCESS = 0, OUT_OF_MEMORY = 2 };

int cuCtxGetCurrent(void **context) {
    *context = (void *)1;
    return SUCCESS;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = 1;
    return SUCCESS;
}

int cuDeviceGetAttribute(int *value) {
    *value = 0;
    return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t *bytes) {
    *bytes = 2 << 20;
    return SUCCESS;
}

int cuMemAddressReserve(void **address, size_t bytes) {
    *address = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return *address == MAP_FAILED ? OUT_OF_MEMORY : SUCCESS;
}

int cuMemAddressFree(void *address, size_t bytes) {
    munmap(address, bytes);
    return SUCCESS;
}

struct properties {
    int type, handle_types, location_type, device;
};

/* A handle is its own size, plus its card's number. */
int cuMemCreate(size_t *handle, size_t bytes, const struct properties *properties) {
    int card = ledger_card_of(properties->device);
    *handle = bytes + card;
    return ledger_take(card, bytes) ? SUCCESS : OUT_OF_MEMORY;
}

int cuMemRelease(size_t handle) {
    ledger_give_back(handle % LEDGER_CARDS, handle - handle % LEDGER_CARDS);
    return SUCCESS;
}

/* What a library asks for itself. It is on the first device, and stays until the process ends. */
int cuMemAlloc_v2(void **address, size_t bytes) {
    return ledger_take(ledger_card_of(0), bytes) ? cuMemAddressReserve(address, bytes)
                                                 : OUT_OF_MEMORY;
}
