/* A stand-in for libnvidia-ml.so.1, to load under the real pynvml where there is no GPU.
 * Every call reads the file that NVML_STAND_IN names; harness/nvml.py writes it. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6, TOO_SMALL = 7 };
enum { MAX_DEVICES = 32, MAX_PROCESSES = 256 };

typedef unsigned long long u64;
typedef struct { u64 total, free, used; } memory_t;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } process_t;

static char driver[80];
static int init_error, hangs, init_milliseconds, devices, processes;
enum { HANDLE, MEMORY, COMPUTE, GRAPHICS, MPS, CALLS }; /* those that can fail on their own */
static struct {
    char uuid[96], model[96];
    u64 total, used;
    int error, parent, numa_node, errors[CALLS];
} device[MAX_DEVICES];
static struct { int device; char list; unsigned pid; u64 used; } process[MAX_PROCESSES];

static void load(void) {
    for (;;) {
        char line[256];
        FILE *file = fopen(getenv("NVML_STAND_IN"), "r");
        if (!file) abort();
        devices = processes = 0;
        while (fgets(line, sizeof line, file)) {
            sscanf(line, "driver %79s %d %d %d", driver, &init_error, &hangs, &init_milliseconds);
            __typeof__(*device) *d = &device[devices];
            devices += sscanf(line, "device %95s %llu %llu %d %d %d %d %d %d %d %d %95[^\n]", d->uuid,
                              &d->total, &d->used, &d->error, &d->parent, &d->numa_node,
                              d->errors + HANDLE, d->errors + MEMORY, d->errors + COMPUTE,
                              d->errors + GRAPHICS, d->errors + MPS, d->model) == 12;
            processes += sscanf(line, "process %d %c %u %llu", &process[processes].device,
                                &process[processes].list, &process[processes].pid,
                                &process[processes].used) == 4;
        }
        fclose(file);
        if (!hangs) return;
        usleep(50000);
    }
}

/* A handle is a device's place in the file, plus one. */
#define DEVICE(handle) device[(intptr_t)(handle) - 1]

static int find(int parent, unsigned index, void **handle) {
    for (intptr_t at = 0; at < devices; at++)
        if (device[at].parent == parent && index-- == 0) return *handle = (void *)(at + 1), OK;
    return NOT_FOUND;
}

static int has_instances(void *handle) {
    void *first;
    return find((intptr_t)handle - 1, 0, &first) == OK;
}

static int list(void *handle, char which, unsigned *count, process_t *out) {
    unsigned found = 0;
    load();
    if (DEVICE(handle).error) return DEVICE(handle).error;
    int refusal = DEVICE(handle).errors[which == 'c' ? COMPUTE : which == 'g' ? GRAPHICS : MPS];
    if (refusal) return refusal;
    if (has_instances(handle)) return NO_PERMISSION;
    for (int at = 0; at < processes; at++) {
        if (process[at].device != (intptr_t)handle - 1 || process[at].list != which) continue;
        if (found < *count) out[found] = (process_t){process[at].pid, process[at].used, ~0u, ~0u};
        found++;
    }
    int status = found > *count ? TOO_SMALL : OK;
    return *count = found, status;
}

/* Adds a letter to the file beside the state: "o" when it is opened, and "c" when it is closed. */
static int note(char letter) {
    char path[4096];
    snprintf(path, sizeof path, "%s.opens", getenv("NVML_STAND_IN"));
    FILE *file = fopen(path, "a");
    if (file) fputc(letter, file), fclose(file);
    return OK;
}

int nvmlInitWithFlags(unsigned flags) {
    return load(), usleep(1000 * init_milliseconds), init_error ? init_error : note('o');
}
int nvmlShutdown(void) { return note('c'); }
const char *nvmlErrorString(int error) { return "stand-in error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) {
    return load(), snprintf(out, size, "%s", driver), OK;
}
int nvmlDeviceGetCount_v2(unsigned *count) {
    void *handle;
    for (load(), *count = 0; find(-1, *count, &handle) == OK;) ++*count;
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) {
    return load(), find(-1, index, handle) == OK ? DEVICE(*handle).errors[HANDLE] : INVALID;
}
int nvmlDeviceGetUUID(void *handle, char *out, unsigned size) {
    return snprintf(out, size, "%s", DEVICE(handle).uuid), DEVICE(handle).error;
}
int nvmlDeviceGetName(void *handle, char *out, unsigned size) {
    return snprintf(out, size, "%s", DEVICE(handle).model), DEVICE(handle).error;
}
int nvmlDeviceGetMemoryInfo(void *handle, memory_t *out) {
    load();
    if (has_instances(handle)) return NO_PERMISSION;
    if (DEVICE(handle).errors[MEMORY]) return DEVICE(handle).errors[MEMORY];
    u64 total = DEVICE(handle).total, used = DEVICE(handle).used;
    return *out = (memory_t){total, total - used, used}, DEVICE(handle).error;
}
int nvmlDeviceGetNumaNodeId(void *handle, unsigned *node) {
    return *node = DEVICE(handle).numa_node, DEVICE(handle).numa_node < 0 ? NOT_SUPPORTED : OK;
}
int nvmlDeviceGetMigMode(void *handle, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return has_instances(handle) ? OK : NOT_SUPPORTED;
}
int nvmlDeviceGetMaxMigDeviceCount(void *handle, unsigned *count) { return *count = 7, OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(void *handle, unsigned index, void **out) {
    return find((intptr_t)handle - 1, index, out);
}

#define PROCESS_LIST(kind, version, which) \
    int nvmlDeviceGet##kind##RunningProcesses_##version(void *h, unsigned *n, process_t *out) { \
        return list(h, which, n, out); \
    }
PROCESS_LIST(Compute, v2, 'c')
PROCESS_LIST(Graphics, v2, 'g')
PROCESS_LIST(MPSCompute, v2, 'm')
PROCESS_LIST(Compute, v3, 'c')
PROCESS_LIST(Graphics, v3, 'g')
PROCESS_LIST(MPSCompute, v3, 'm')
