// Wraps dlsym as profilers do, ahead of the shim. It also reports each function that the program
// gets from cuGetProcAddress, and whether that is one of the shim's.
#include "common.h"

static CUresult (*next_get)(const char *, void **, int, cuuint64_t, void *);

static CUresult get(const char *name, void **out, int version, cuuint64_t flags, void *found) {
    CUresult result = next_get(name, out, version, flags, found);
    if (getenv("TRACE") && *out) printf("%s %s\n", name, is_hook(*out) ? "hook" : "driver");
    if (!strcmp(name, "cuGetProcAddress") && version >= 12000) *out = get;
    return result;
}

void *dlsym(void *handle, const char *name) {
    void *(*next)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    void *found = next(handle, name);
    if (strcmp(name, "cuGetProcAddress_v2")) return found;
    next_get = found;
    return get;
}
