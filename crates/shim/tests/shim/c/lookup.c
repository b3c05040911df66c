// Finds CUDA's functions at run time, as the CUDA runtime and most libraries do.
#include "common.h"

typedef CUresult (*get_v1)(const char *, void **, int, cuuint64_t);
typedef CUresult (*get_v2)(const char *, void **, int, cuuint64_t, void *);

static void *cuda;
static const char *route;

static void *by_address(const char *name, int version, int flags) {
    void *function;
    OK(((get_v2)dlsym(cuda, "cuGetProcAddress_v2"))(name, &function, version, flags, NULL));
    return function;
}

static void *find(const char *base, const char *symbol) {
    void *function = NULL;
    if (!strcmp(route, "dlsym")) return dlsym(cuda, symbol);
    if (!strcmp(route, "default")) return dlsym(RTLD_DEFAULT, symbol);
    if (!strcmp(route, "address")) OK(((get_v1)dlsym(cuda, "cuGetProcAddress"))(base, &function, 11030, 0));
    if (!strcmp(route, "address-v2")) return by_address(base, 12000, 0);
    // It can be asked for itself.
    if (!strcmp(route, "itself")) OK(((get_v2)by_address("cuGetProcAddress", 12000, 0))(base, &function, 12000, 0, NULL));
    return function;
}

// Prints the total MiB, and those that it can allocate, by way of the route and library named.
static void fill(char **arguments) {
    CUcontext context;
    size_t total, got = 0;
    route = arguments[0];
    CHECK(cuda = dlopen(arguments[1], RTLD_NOW | (strcmp(route, "default") ? 0 : RTLD_GLOBAL)));
    OK(((typeof(&cuInit))find("cuInit", "cuInit"))(0));
    OK(((typeof(&cuDevicePrimaryCtxRetain))find("cuDevicePrimaryCtxRetain", "cuDevicePrimaryCtxRetain"))(&context, 0));
    OK(((typeof(&cuCtxSetCurrent))dlsym(cuda, "cuCtxSetCurrent"))(context));
    OK(((typeof(&cuMemGetInfo))find("cuMemGetInfo", "cuMemGetInfo_v2"))(&(size_t){0}, &total));
    typeof(&cuMemAlloc) allocate = find("cuMemAlloc", "cuMemAlloc_v2");
    while (got <= total / MIB && !allocate(&(CUdeviceptr){0}, 256 * MIB)) got += 256;
    printf("%zu %zu\n", total / MIB, got);
}

// Prints what `cuGetProcAddress` gives for each name, version and flags: whose, and which export.
static void resolve(char **arguments) {
    CHECK(cuda = dlopen("libcuda.so.1", RTLD_NOW));
    for (; *arguments; arguments += 3) {
        void *function = by_address(arguments[0], atoi(arguments[1]), atoi(arguments[2]));
        if (!function) puts("none");
        else if (!is_hook(function)) puts("driver");
        else puts(function == dlsym(cuda, getenv("EXPECTED")) ? "hook" : "another hook");
    }
}

// Prints each of the names that NVIDIA's libraries lack, or that does not lead to a hook.
static void unhooked(char **arguments) {
    void *nvml = dlopen("libnvidia-ml.so.1", RTLD_NOW);
    CHECK(nvml && (cuda = dlopen("libcuda.so.1", RTLD_NOW)));
    for (; *arguments; arguments++)
        if (!is_hook(dlsym(**arguments == 'n' ? nvml : cuda, *arguments))) puts(*arguments);
}

// Prints what the CUDA runtime's first call returns.
static void runtime(char **arguments) {
    int (*count_devices)(int *) = dlsym(dlopen(arguments[0], RTLD_NOW), "cudaGetDeviceCount");
    printf("%d\n", count_devices(&(int){0}));
}

// What `dlsym` means to a program that does not use CUDA. The argument is wrapper.c's library.
static void bystander(char **arguments) {
    CHECK(!dlsym(RTLD_DEFAULT, "cuInit") && dlerror());
    CHECK(!dlsym(dlopen(NULL, RTLD_NOW), "nvmlDeviceGetMemoryInfo") && dlerror());
    CHECK(dlsym(RTLD_DEFAULT, "getpid") == getpid && !dlerror());
    CHECK(dlvsym(RTLD_DEFAULT, "getpid", "GLIBC_2.2.5") == getpid);

    void *library = dlopen(arguments[0], RTLD_NOW);
    CHECK(((int (*)(void))dlsym(library, "cudnnCreate"))() == 9);
    CHECK(((int (*)(void))dlsym(library, "cuMemFree_v2"))() == 7);
    // These depend on who is asking.
    CHECK(((void *(*)(void *))dlsym(library, "find_own"))(RTLD_DEFAULT));
    CHECK(!((void *(*)(void *))dlsym(library, "find_own"))(RTLD_NEXT));
}

// Prints which of a hooked and an unhooked function are found from here, and from the library named,
// which links to libcuda and so loads it for itself alone.
static void scopes(char **arguments) {
    void *(*find_there)(const char *) = dlsym(dlopen(arguments[0], RTLD_NOW), "find");
    printf("%d %d ", !!dlsym(RTLD_NEXT, "cuInit"), !!dlsym(RTLD_NEXT, "cuDeviceGetCount"));
    printf("%d %d\n", is_hook(find_there("cuInit")), !!find_there("cuDeviceGetCount"));
}

// Prints what `cuInit` returns to stub.c's library, which is the argument.
static void stub(char **arguments) {
    printf("%d\n", ((int (*)(void))dlsym(dlopen(arguments[0], RTLD_NOW), "start"))());
}

MAIN(COMMAND(scopes), COMMAND(stub), COMMAND(fill), COMMAND(resolve), COMMAND(unhooked), COMMAND(runtime), COMMAND(bystander))
