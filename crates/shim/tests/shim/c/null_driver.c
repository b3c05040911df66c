// A libcuda that does nothing, so that only the shim's own cost is left. It needs no newer glibc
// than it is built for. Its one GPU's UUID is all zeros.
#include <stddef.h>
#include <string.h>
#include <unistd.h>

int cuInit(void) { return 0; }
int cuDeviceGetCount(int *out) { return *out = 1, 0; }
int cuDeviceGetUuid(char *out) { return memset(out, 0, 16), 0; }
int cuDeviceTotalMem_v2(size_t *out) { return *out = 80ul << 30, 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = *total = 80ul << 30, 0; }
int cuCtxSetCurrent(void) { return 0; }
int cuCtxGetCurrent(size_t *out) { return *out = 1, 0; }
int cuCtxGetDevice(int *out) { return *out = 0; }
int cuCtxSynchronize(void) { return 0; }
int cuStreamCreate(void) { return 0; }
int cuStreamIsCapturing(void *stream, int *out) { return *out = 0; }
int cuModuleLoadData(void) { return 0; }
int cuModuleGetFunction(void) { return 0; }
int cuLaunchKernel(void) { return 0; }
int cuMemFree_v2(void) { return 0; }

// A real context takes about this long, which is what makes queueing for a lock so slow.
int cuDevicePrimaryCtxRetain(size_t *out) { return *out = 1, usleep(300000); }

int cuMemAlloc_v2(size_t *out) {
    static size_t last;
    return *out = last += 512, 0;
}

// From a CUDA that is newer than the shim.
int cuMemAlloc_v3(void) { return 0; }
int cuGetProcAddress_v2(const char *name, void **out) { return *out = cuMemAlloc_v3, 0; }
