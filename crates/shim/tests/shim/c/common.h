// What the test programs share. They are in C so that NVIDIA's own header checks each signature.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

#define FAIL(format, ...) \
    (fprintf(stderr, "%s:%d: " format "\n", __FILE__, __LINE__, __VA_ARGS__), exit(1))
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define EXPECT(wanted, call) \
    ({ int status = (call); if (status != (wanted)) FAIL("%s returned %d", #call, status); })
#define OK(call) EXPECT(0, call)

struct command {
    const char *name;
    void (*run)(char **arguments);
};

// Runs the command that the first argument names.
#define MAIN(...) \
    int main(int count, char **arguments) { \
        struct command commands[] = {__VA_ARGS__}; \
        setvbuf(stdout, NULL, _IOLBF, 0); \
        for (size_t i = 0; count > 1 && i < COUNT(commands); i++) \
            if (!strcmp(arguments[1], commands[i].name)) return commands[i].run(arguments + 2), 0; \
        return 2; \
    }
#define COMMAND(name) {#name, name}

static inline CUcontext enter(void) {
    CUcontext context;
    OK(cuInit(0));
    OK(cuDevicePrimaryCtxRetain(&context, 0));
    OK(cuCtxSetCurrent(context));
    return context;
}

static inline long free_mib(void) {
    size_t free, total;
    OK(cuMemGetInfo(&free, &total));
    return free / MIB;
}

static inline double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static inline int is_hook(void *function) {
    Dl_info info;
    return dladdr(function, &info) && strstr(info.dli_fname, "aliquot");
}
