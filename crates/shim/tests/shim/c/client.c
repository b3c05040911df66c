// Prints the GPU's total MiB, and those that it can allocate, up to 4096. It can be built as a program
// or a library. With DLSYM it looks the driver up, with TABLE it calls it through a constant, and with
// EARLY it does its work in a constructor.
#include "common.h"

#define NAME(function) #function
#ifdef DLSYM
#define CALL(function) ((typeof(&function))dlsym(dlopen("libcuda.so.1", RTLD_NOW), NAME(function)))
#elif defined TABLE
#define CALL(function) ({ static typeof(&function) const table[] = {function}; *(typeof(&function) volatile *)table; })
#else
#define CALL(function) function
#endif

static void fill(void) {
    CUcontext context;
    size_t total, got = 0;
    OK(CALL(cuInit)(0));
    OK(CALL(cuDevicePrimaryCtxRetain)(&context, 0));
    OK(CALL(cuCtxSetCurrent)(context));
    OK(CALL(cuMemGetInfo)(&(size_t){0}, &total));
    while (got < 4096 && !CALL(cuMemAlloc)(&(CUdeviceptr){0}, 256 * MIB)) got += 256;
    printf("%zu %zu\n", total / MIB, got);
    // A namespace has a libc of its own, which nothing flushes at exit.
    fflush(stdout);
}

#ifdef EARLY
__attribute__((constructor)) static void early(void) { fill(); }
int main(void) { return 0; }
#else
int main(void) { return fill(), 0; }
#endif
