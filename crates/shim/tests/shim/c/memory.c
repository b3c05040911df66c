// Allocates in every way that CUDA offers. Each command expects a share of a few GiB.
#include "common.h"
#include <pthread.h>
#include <sys/wait.h>

#define CHUNK (64 * MIB)
#define MOST_CHUNKS 256
// A real driver keeps a little for itself now and then.
#define ASSERT_FREE(mib) ({ long now = free_mib(); if (labs(now - (mib)) > 40) FAIL("%ld MiB free, not %ld", now, (long)(mib)); })

typedef unsigned long long handle;

static CUstream stream;
static CUmemoryPool pool;
static const CUmemAllocationProp on_device = {
    .type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
static const CUmemPoolProps pool_on_device = {
    .allocType = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};

CUresult cuMemAllocAsync_ptsz(CUdeviceptr *, size_t, CUstream);

static CUresult linear(handle *out) { return cuMemAlloc(out, CHUNK); }
static CUresult managed(handle *out) { return cuMemAllocManaged(out, CHUNK, CU_MEM_ATTACH_GLOBAL); }
// Rows of 4 bytes are padded to 512.
static CUresult pitched(handle *out) { return cuMemAllocPitch(out, &(size_t){0}, 4, CHUNK / 512, 4); }
static CUresult async(handle *out) { return cuMemAllocAsync(out, CHUNK, stream); }
static CUresult per_thread(handle *out) { return cuMemAllocAsync_ptsz(out, CHUNK, 0); }
static CUresult pooled(handle *out) { return cuMemAllocFromPoolAsync(out, CHUNK, pool, stream); }
static CUresult virtual(handle *out) { return cuMemCreate(out, CHUNK, &on_device, 0); }
static CUresult array(handle *out) {
    return cuArrayCreate((CUarray *)out, &(CUDA_ARRAY_DESCRIPTOR){2048, 2048, CU_AD_FORMAT_FLOAT, 4});
}
static CUresult array_3d(handle *out) {
    return cuArray3DCreate((CUarray *)out, &(CUDA_ARRAY3D_DESCRIPTOR){256, 256, 256, CU_AD_FORMAT_FLOAT, 1, 0});
}
// 48 MiB, and a third as much again in its smaller levels.
static CUresult mipmapped(handle *out) {
    CUDA_ARRAY3D_DESCRIPTOR shape = {4096, 3072, 0, CU_AD_FORMAT_FLOAT, 1, 0};
    return cuMipmappedArrayCreate((CUmipmappedArray *)out, &shape, 8);
}

static CUresult free_linear(handle h) { return cuMemFree(h); }
static CUresult free_async(handle h) { return cuMemFreeAsync(h, stream); }
static CUresult free_virtual(handle h) { return cuMemRelease(h); }
static CUresult free_array(handle h) { return cuArrayDestroy((CUarray)h); }
static CUresult free_mipmapped(handle h) { return cuMipmappedArrayDestroy((CUmipmappedArray)h); }

static const struct family {
    const char *name;
    CUresult (*allocate)(handle *);
    CUresult (*free)(handle);
} families[] = {
    {"linear", linear, free_linear},      {"managed", managed, free_linear},
    {"pitched", pitched, free_linear},    {"async", async, free_async},
    {"per-thread", per_thread, free_linear}, {"pooled", pooled, free_async},
    {"virtual", virtual, free_virtual},   {"array", array, free_array},
    {"array-3d", array_3d, free_array},   {"mipmapped", mipmapped, free_mipmapped},
};

static long set_up(void) {
    enter();
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuMemPoolCreate(&pool, &pool_on_device));
    return free_mib();
}

// Allocates until that fails as it should, frees it all, and returns the MiB that it got.
static long fill_and_empty(const struct family *family) {
    handle held[MOST_CHUNKS];
    size_t count = 0;
    CUresult result;
    while (!(result = family->allocate(&held[count]))) CHECK(++count < MOST_CHUNKS);
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, result);
    OK(cuCtxSynchronize());
    for (size_t i = 0; i < count; i++) OK(family->free(held[i]));
    OK(cuStreamSynchronize(stream));
    OK(cuStreamSynchronize(CU_STREAM_PER_THREAD));
    return count * CHUNK / MIB;
}

// Prints the MiB that were free, then those that the family got, twice over.
static void fill(char **arguments) {
    long free = set_up();
    const struct family *family = families;
    while (strcmp(family->name, arguments[0])) family++;
    long first = fill_and_empty(family);
    ASSERT_FREE(free);
    printf("%ld %ld %ld\n", free, first, fill_and_empty(family));
}

// Prints the total and free MiB, having taken that many, and then waits to be killed.
static void hold(char **arguments) {
    size_t total, device_total;
    enter();
    if (atol(arguments[0])) OK(cuMemAlloc(&(CUdeviceptr){0}, atol(arguments[0]) * MIB));
    OK(cuMemGetInfo(&(size_t){0}, &total));
    OK(cuDeviceTotalMem(&device_total, 0));
    CHECK(total == device_total);
    printf("%zu %ld\n", total / MIB, free_mib());
    pause();
}

// Takes all that it can, a MiB at a time in the end, prints how many, and waits to be killed.
static void grab(char **arguments) {
    long got = 0;
    enter();
    printf("ready\n");
    getchar();
    for (long step = 16; step; step /= 16)
        while (!cuMemAlloc(&(CUdeviceptr){0}, step * MIB)) got += step;
    printf("%ld\n", got);
    pause();
}

// Prints both versions of NVML's total, free and used MiB. It never initialises CUDA.
static void nvml(char **arguments) {
    unsigned long long v1[3], v2[5] = {40 | 2 << 24};
    void *library = dlopen("libnvidia-ml.so.1", RTLD_NOW), *device;
    int (*init)(void) = dlsym(library, "nvmlInit_v2");
    int (*find)(const char *, void **) = dlsym(library, "nvmlDeviceGetHandleByUUID");
    int (*get)(void *, void *) = dlsym(library, "nvmlDeviceGetMemoryInfo");
    int (*get_v2)(void *, void *) = dlsym(library, "nvmlDeviceGetMemoryInfo_v2");
    OK(init() || find(arguments[0], &device) || get(device, v1) || get_v2(device, v2));
    CHECK(v2[1] == v2[2] + v2[3] + v2[4]);
    printf("%llu %llu %llu %llu %llu %llu\n", v1[0] / MIB, v1[1] / MIB, v1[2] / MIB, v2[1] / MIB, v2[3] / MIB, v2[4] / MIB);
}

static void pools_keep_memory(char **arguments) {
    CUdeviceptr pointer;
    long free = set_up();
    OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){-1}));
    for (int round = 0; round < 200; round++) {
        OK(cuMemAllocFromPoolAsync(&pointer, (1024 - round) * MIB, pool, stream));
        OK(cuMemFreeAsync(pointer, stream));
    }
    OK(cuStreamSynchronize(stream));
    ASSERT_FREE(free - 1024);
    // What is only cached makes way for another family.
    OK(cuMemAlloc(&pointer, (free - 128) * MIB));
}

static void pools_grow_in_steps(char **arguments) {
    CUdeviceptr pointer;
    long free = set_up();
    OK(cuMemAlloc(&pointer, (free - 16) * MIB));
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuMemAllocAsync(&pointer, MIB, stream));
    CHECK(free_mib() > 8);
}

static void mappings_keep_memory(char **arguments) {
    CUmemGenericAllocationHandle first, second, again;
    CUdeviceptr start;
    long free = set_up();
    OK(cuMemAddressReserve(&start, 512 * MIB, 0, 0, 0));
    OK(cuMemCreate(&first, 256 * MIB, &on_device, 0));
    OK(cuMemCreate(&second, 256 * MIB, &on_device, 0));
    OK(cuMemMap(start, 256 * MIB, 0, first, 0));
    OK(cuMemMap(start + 256 * MIB, 256 * MIB, 0, second, 0));
    OK(cuMemRelease(first) || cuMemRelease(second));
    ASSERT_FREE(free - 512);
    OK(cuMemRetainAllocationHandle(&again, (void *)(start + MIB)));
    OK(cuMemUnmap(start, 512 * MIB));
    ASSERT_FREE(free - 256);
    OK(cuMemRelease(again));
    ASSERT_FREE(free);
}

// The location's number is a NUMA node here, not a GPU.
static void host_memory_is_free(char **arguments) {
    CUmemLocation host = {CU_MEM_LOCATION_TYPE_HOST_NUMA, 0};
    CUmemoryPool host_pool;
    long free = set_up();
    OK(cuMemCreate(&(handle){0}, 256 * MIB, &(CUmemAllocationProp){.type = 1, .location = host}, 0));
    OK(cuMemPoolCreate(&host_pool, &(CUmemPoolProps){.allocType = 1, .location = host}));
    OK(cuMemAllocFromPoolAsync(&(CUdeviceptr){0}, 256 * MIB, host_pool, stream));
    ASSERT_FREE(free);
}

static void no_context_is_needed(char **arguments) {
    long free = set_up();
    OK(cuCtxSetCurrent(NULL));
    OK(cuMemCreate(&(handle){0}, CHUNK, &on_device, 0));
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuMemCreate(&(handle){0}, free / 2 * 2 * MIB, &on_device, 0));
    EXPECT(CUDA_ERROR_INVALID_CONTEXT, linear(&(handle){0}));
}

static CUgraphExec graph_allocating(long mib, int by_capture) {
    CUgraph graph;
    CUgraphExec ready;
    CUgraphNode node;
    CUDA_MEM_ALLOC_NODE_PARAMS allocation = {.poolProps = pool_on_device, .bytesize = mib * MIB};
    if (by_capture) {
        OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        OK(cuMemAllocAsync(&allocation.dptr, mib * MIB, stream));
        OK(cuMemFreeAsync(allocation.dptr, stream));
        OK(cuStreamEndCapture(stream, &graph));
    } else {
        OK(cuGraphCreate(&graph, 0));
        OK(cuGraphAddMemAllocNode(&node, graph, NULL, 0, &allocation));
        OK(cuGraphAddMemFreeNode(&(CUgraphNode){0}, graph, &node, 1, allocation.dptr));
    }
    OK(cuGraphInstantiate(&ready, graph, 0));
    return ready;
}

static void graphs(char **arguments) {
    int by_capture = !strcmp(arguments[0], "captured");
    long free = set_up();
    CUgraphExec small = graph_allocating(512, by_capture), large = graph_allocating(free + 64, by_capture);
    ASSERT_FREE(free);
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuGraphLaunch(large, stream));
    OK(cuGraphLaunch(small, stream) || cuGraphLaunch(small, stream) || cuStreamSynchronize(stream));
    ASSERT_FREE(free - 512);
    OK(cuDeviceGraphMemTrim(0));
    ASSERT_FREE(free);
}

static void contexts(char **arguments) {
    CUcontext extra, primary = enter();
    long free = free_mib();
    OK(cuCtxCreate(&extra, 0, 0));
    CHECK(free_mib() < free - 64);
    OK(cuMemAlloc(&(CUdeviceptr){0}, 256 * MIB));
    OK(cuCtxDestroy(extra) || cuCtxSetCurrent(primary));
    ASSERT_FREE(free);

    CUresult (*ends[])(CUdevice) = {cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxReset};
    for (size_t i = 0; i < COUNT(ends); i++) {
        OK(cuMemAlloc(&(CUdeviceptr){0}, 256 * MIB));
        // This release is not the last.
        enter();
        OK(cuDevicePrimaryCtxRelease(0));
        ASSERT_FREE(free - 256);
        OK(ends[i](0));
        enter();
        ASSERT_FREE(free);
    }

    // Too little is left for another, though enough to try.
    OK(cuMemAlloc(&(CUdeviceptr){0}, (free - 68) * MIB));
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuCtxCreate(&extra, 0, 0));
    ASSERT_FREE(68);
}

// The simulator takes this much more each time. The wait is far shorter than that for an audit.
static void take_unseen(long mib) {
    OK(cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, mib * MIB));
    usleep(60000);
}

// Ends with 64 MiB of managed memory and 1,536 that no call allocated, and waits to be killed.
static void unseen_memory(char **arguments) {
    set_up();
    OK(managed(&(handle){0}));
    long free = free_mib();
    take_unseen(512);
    ASSERT_FREE(free - 512);
    take_unseen(512);
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&(CUdeviceptr){0}, (free - 768) * MIB));
    take_unseen(512);
    printf("ready\n");
    pause();
}

static void bad_calls(char **arguments) {
    CUdeviceptr pointer;
    long free = set_up();
    EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuMemAlloc(&pointer, -1));
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemAlloc(NULL, 512 * MIB));
    OK(cuMemAlloc(&pointer, 512 * MIB));
    OK(cuMemFree(pointer));
    EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemFree(pointer));
    ASSERT_FREE(free);
}

static void forks(char **arguments) {
    CUdeviceptr pointer;
    int outcome;
    long free = set_up();
    OK(cuMemAlloc(&pointer, 512 * MIB));
    if (!fork()) {
        EXPECT(CUDA_ERROR_NOT_INITIALIZED, cuMemFree(pointer));
        EXPECT(CUDA_ERROR_NOT_INITIALIZED, linear(&pointer));
        exit(0);
    }
    CHECK(wait(&outcome) > 0 && outcome == 0);
    ASSERT_FREE(free - 512);
}

static void *churn(void *context) {
    CUdeviceptr pointer;
    OK(cuCtxSetCurrent(context));
    for (int round = 0; round < 100; round++) OK(linear(&pointer) || cuMemFree(pointer));
    return NULL;
}

static void threads(char **arguments) {
    pthread_t all[8];
    CUcontext context = enter();
    long free = free_mib();
    for (size_t i = 0; i < COUNT(all); i++) OK(pthread_create(&all[i], NULL, churn, context));
    for (size_t i = 0; i < COUNT(all); i++) OK(pthread_join(all[i], NULL));
    ASSERT_FREE(free);
}

// Prints whether it is an MPS client, and its multiprocessors.
static void mps(char **arguments) {
    int is_client, multiprocessors;
    enter();
    OK(cuDeviceGetAttribute(&is_client, CU_DEVICE_ATTRIBUTE_MPS_ENABLED, 0));
    OK(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
    printf("%d %d\n", is_client, multiprocessors);
}

MAIN(COMMAND(fill), COMMAND(hold), COMMAND(grab), COMMAND(nvml), COMMAND(pools_keep_memory),
     COMMAND(pools_grow_in_steps), COMMAND(mappings_keep_memory), COMMAND(host_memory_is_free),
     COMMAND(no_context_is_needed), COMMAND(graphs), COMMAND(contexts), COMMAND(unseen_memory),
     COMMAND(bad_calls), COMMAND(forks), COMMAND(threads), COMMAND(mps))
