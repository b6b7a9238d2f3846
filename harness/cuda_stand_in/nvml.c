/* libnvidia-ml: reports the ledger, to pynvml and to PyTorch's out-of-memory message. */
#include <stdio.h>

#include "ledger.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7 };

struct memory {
    unsigned long long total, free, used;
};

struct old_process {
    unsigned pid;
    unsigned long long bytes;
};

struct process {
    unsigned pid;
    unsigned long long bytes;
    unsigned gpu_instance, compute_instance;
};

static int answer(char *buffer, unsigned size, const char *text) {
    return (unsigned)snprintf(buffer, size, "%s", text) < size ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
int nvmlDeviceGetGpuFabricInfoV(void) { return SUCCESS; } /* PyTorch warns otherwise. */
const char *nvmlErrorString(void) { return "an error of the stand-in"; }

int nvmlSystemGetDriverVersion(char *text, unsigned size) { return answer(text, size, "580.0"); }

int nvmlDeviceGetName(void *device, char *text, unsigned size) {
    return answer(text, size, "Stand-in GPU");
}

/* A handle is its card's number, plus one. */
static int card_of(void *device) { return (size_t)device - 1; }

int nvmlDeviceGetUUID(void *device, char *text, unsigned size) {
    snprintf(text, size, "GPU-00000000-0000-0000-0000-%012d", card_of(device));
    return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = ledger_cards();
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) {
    *device = (void *)(index + 1UL);
    return index < ledger_cards() ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) {
    unsigned card = -1;
    sscanf(bus, "%*x:%x", &card);
    return nvmlDeviceGetHandleByIndex_v2(card, device);
}

int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) {
    unsigned card = -1;
    sscanf(uuid, "GPU-00000000-0000-0000-0000-%u", &card);
    return nvmlDeviceGetHandleByIndex_v2(card, device);
}

int nvmlDeviceGetMemoryInfo(void *device, struct memory *memory) {
    size_t total = ledger_capacity(), free = ledger_free_bytes(card_of(device));
    *memory = (struct memory){total, free, total - free};
    return SUCCESS;
}

/* `count` comes in as the caller's room, and goes out as the number of holders. */
static int list(void *device, struct holder *found, unsigned *count) {
    unsigned room = *count;
    *count = ledger_holders(card_of(device), found);
    return *count <= room ? SUCCESS : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *device, unsigned *count, struct process *out) {
    struct holder found[LEDGER_SLOTS];
    int error = list(device, found, count);
    for (unsigned i = 0; !error && i < *count; i++)
        out[i] = (struct process){found[i].pid, found[i].bytes, ~0u, ~0u};
    return error;
}

int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, struct old_process *out) {
    struct holder found[LEDGER_SLOTS];
    int error = list(device, found, count);
    for (unsigned i = 0; !error && i < *count; i++)
        out[i] = (struct old_process){found[i].pid, found[i].bytes};
    return error;
}
