/* libcudart. Device memory is address space that nothing may touch, so it costs no RAM.
 * A function here may leave out the trailing parameters that it does not use. */
#include <dlfcn.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <driver_types.h> /* the one that came with PyTorch */

#include "ledger.h"

struct block {
    char *start;
    size_t bytes;
    enum cudaMemoryType type;
    int device;
};

static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;
static void *blocks;
static __thread int last_error, device;

/* Blocks that overlap are equal, so that any address inside a block finds it. */
static int compare(const void *left, const void *right) {
    const struct block *a = left, *b = right;
    return (a->start >= b->start + b->bytes) - (b->start >= a->start + a->bytes);
}

static struct block look_up(const void *address, bool remove) {
    struct block key = {(char *)address, 1, cudaMemoryTypeUnregistered}, result = {0};
    pthread_mutex_lock(&blocks_lock);
    struct block **node = tfind(&key, &blocks, compare), *found = node ? *node : NULL;
    if (found)
        result = *found;
    if (found && remove) {
        tdelete(&key, &blocks, compare);
        free(found);
    }
    pthread_mutex_unlock(&blocks_lock);
    return result;
}

static int map(void **address, size_t bytes, enum cudaMemoryType type, int access, int flags) {
    *address = NULL;
    if (!bytes)
        return cudaSuccess;
    char *start = mmap(NULL, bytes, access, flags | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return last_error = cudaErrorMemoryAllocation;
    struct block *block = malloc(sizeof *block);
    *block = (struct block){start, bytes, type, device};
    pthread_mutex_lock(&blocks_lock);
    tsearch(block, &blocks, compare);
    pthread_mutex_unlock(&blocks_lock);
    *address = start;
    return cudaSuccess;
}

/* Memory */

int cudaMalloc(void **address, size_t bytes) {
    if (!ledger_take(ledger_card_of(device), bytes))
        return last_error = cudaErrorMemoryAllocation;
    int error = map(address, bytes, cudaMemoryTypeDevice, PROT_NONE, MAP_PRIVATE | MAP_NORESERVE);
    if (error)
        ledger_give_back(ledger_card_of(device), bytes);
    return error;
}

int cudaHostAlloc(void **address, size_t bytes) {
    int access = PROT_READ | PROT_WRITE;
    return map(address, bytes, cudaMemoryTypeHost, access, MAP_SHARED | MAP_POPULATE);
}

int cudaFree(void *address) {
    struct block block = look_up(address, true);
    if (block.type == cudaMemoryTypeDevice)
        ledger_give_back(ledger_card_of(block.device), block.bytes);
    if (block.bytes)
        munmap(block.start, block.bytes);
    return cudaSuccess;
}

int cudaFreeHost(void *address) { return cudaFree(address); }

int cudaMemGetInfo(size_t *free_bytes, size_t *capacity) {
    *free_bytes = ledger_free_bytes(ledger_card_of(device));
    *capacity = ledger_capacity();
    return cudaSuccess;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    struct block block = look_up(address, false);
    *attributes = (struct cudaPointerAttributes){.type = block.type, .device = block.device};
    return cudaSuccess;
}

/* A copy to the host writes zeros, so that `tensor.cpu()` takes the RAM that it really would. */
int cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    if (kind == cudaMemcpyDeviceToHost)
        memset(to, 0, bytes);
    else if (kind == cudaMemcpyHostToHost)
        memcpy(to, from, bytes);
    return cudaSuccess;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
    return cudaMemcpy(to, from, bytes, kind);
}

/* The devices */

int cudaGetDeviceCount(int *count) {
    for (*count = 0; ledger_card_of(*count) >= 0;)
        ++*count;
    return *count ? cudaSuccess : (last_error = cudaErrorNoDevice);
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
    *properties = (struct cudaDeviceProp){
        .name = "Stand-in GPU",
        .uuid.bytes[15] = ledger_card_of(index),
        .pciBusID = ledger_card_of(index),
        .totalGlobalMem = ledger_capacity(),
        .major = 9,
        .warpSize = 32,
        .multiProcessorCount = 132,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .sharedMemPerBlock = 49152,
        .sharedMemPerBlockOptin = 232448,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
    };
    return cudaSuccess;
}

static int answer(int *place, int value) {
    *place = value;
    return cudaSuccess;
}

int cudaGetDevice(int *index) { return answer(index, device); }
int cudaSetDevice(int index) { return answer(&device, index); }
int cudaDriverGetVersion(int *version) { return answer(version, CUDA_MAJOR * 1000); }
int cudaRuntimeGetVersion(int *version) { return answer(version, CUDA_MAJOR * 1000); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count) { return answer(count, 1); }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
    if (status)
        *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

/* Errors */

int cudaGetLastError(void) {
    int error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(int error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the stand-in";
}

const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

/* Streams, events and kernels: everything has always just finished. */

static int new_handle(size_t *handle) {
    static _Atomic size_t last = 0x1000;
    *handle = last += 8;
    return cudaSuccess;
}

int cudaStreamCreateWithPriority(size_t *stream) { return new_handle(stream); }
int cudaEventCreateWithFlags(size_t *event) { return new_handle(event); }
int cudaStreamIsCapturing(void *stream, int *status) { return answer(status, 0); }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return answer(status, 0); }

int cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = 0;
    return answer(highest, -5);
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    *attributes = (struct cudaFuncAttributes){.binaryVersion = 90, .maxThreadsPerBlock = 1024};
    return cudaSuccess;
}

int __cudaPushCallConfiguration(void) { return 1; /* The caller then skips the kernel. */ }

void **__cudaRegisterFatBinary(void) {
    static void *handle;
    return &handle;
}
