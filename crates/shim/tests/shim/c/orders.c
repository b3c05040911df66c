// Makes a context, and then carries out the orders on its standard input, one to a line. It answers
// the context and each order with CUDA's result.
#include "common.h"

static const CUmemLocation device = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
static CUstream stream;
static CUmemoryPool cache;
static CUfunction kernel;

// What `drop` can free, the latest last.
static struct { char kind; unsigned long long handle; } held[1024], *next = held;
#define HOLD(letter, call) (next->kind = letter, (call) ?: (next++, 0))

static CUresult drop(void) {
    next--;
    if (next->kind == 'v') return cuMemRelease(next->handle);
    if (next->kind == 'a') return cuArrayDestroy((CUarray)next->handle);
    if (next->kind == 'l') return cuMemFree(next->handle);
    // Without the trim, the pool would stay charged to the share until the next audit.
    CUmemoryPool pool;
    OK(cuDeviceGetDefaultMemPool(&pool, 0));
    return cuMemFreeAsync(next->handle, stream) ?: cuStreamSynchronize(stream) ?: cuMemPoolTrimTo(pool, 0);
}

// The graph's memory is given back at once.
static CUresult run_graph(size_t bytes) {
    CUgraph graph;
    CUgraphExec ready;
    CUDA_MEM_ALLOC_NODE_PARAMS node = {.poolProps = {.allocType = 1, .location = device}, .bytesize = bytes};
    OK(cuGraphCreate(&graph, 0) || cuGraphAddMemAllocNode(&(CUgraphNode){0}, graph, NULL, 0, &node));
    OK(cuGraphInstantiate(&ready, graph, 0));
    return cuGraphLaunch(ready, stream) ?: cuDeviceGraphMemTrim(0);
}

static CUresult launch(void) {
    return cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){&(unsigned){1}}, NULL);
}

// Blocks on a standard error that nobody reads, in an exit handler.
static void hang(void) {
    printf("0\n");
    for (;;) fputs("................................................................", stderr);
}

static CUresult obey(const char *order, size_t mib) {
#define ON(name, call) if (!strcmp(order, name)) return call
    unsigned long long *out = &next->handle;
    size_t bytes = mib * MIB;
    ON("linear", HOLD('l', cuMemAlloc(out, bytes)));
    ON("pitched", HOLD('l', cuMemAllocPitch(out, &(size_t){0}, MIB, mib, 4)));
    ON("pooled", HOLD('p', cuMemAllocAsync(out, bytes, stream)));
    ON("virtual", HOLD('v', cuMemCreate(out, bytes, &(CUmemAllocationProp){.type = 1, .location = device}, 0)));
    ON("array", HOLD('a', cuArrayCreate((CUarray *)out, &(CUDA_ARRAY_DESCRIPTOR){mib, 1 << 16, CU_AD_FORMAT_FLOAT, 4})));
    ON("graph", run_graph(bytes));
    ON("heap", cuCtxSetLimit(CU_LIMIT_MALLOC_HEAP_SIZE, bytes));
    ON("launch", cuCtxSetLimit(CU_LIMIT_PRINTF_FIFO_SIZE, bytes) ?: launch());
    ON("cache", cuMemAllocFromPoolAsync(out, bytes, cache, stream) ?: cuMemFreeAsync(*out, stream) ?: cuStreamSynchronize(stream));
    ON("kernel", launch());
    ON("wait", cuStreamSynchronize(stream));
    ON("drop", drop());
    ON("free", free_mib());
    ON("fork", fork() ? 0 : (alarm(20), pause()));
    ON("hang", (atexit(hang), exit(0), 0));
    FAIL("no such order as %s", order);
}

int main(void) {
    static char code[4096];
    char order[16];
    size_t mib;
    CUcontext context;
    CUmodule module;
    setvbuf(stdout, NULL, _IOLBF, 0);
    OK(cuInit(0));
    CUresult result = cuDevicePrimaryCtxRetain(&context, 0);
    if (result) return printf("%d\n", result), 0;
    CHECK(fread(code, 1, sizeof(code) - 1, fopen(KERNEL, "r")));
    OK(cuCtxSetCurrent(context) || cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    OK(cuModuleLoadData(&module, code) || cuModuleGetFunction(&kernel, module, "pause"));
    OK(cuMemPoolCreate(&cache, &(CUmemPoolProps){.allocType = 1, .location = device}));
    OK(cuMemPoolSetAttribute(cache, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &(cuuint64_t){-1}));
    printf("0\n");
    while (scanf("%15s %zu", order, &mib) == 2) printf("%d\n", obey(order, mib));
}
