// A library that is not NVIDIA's driver, with names that look like the driver's.
#define _GNU_SOURCE
#include <dlfcn.h>

int cudnnCreate(void) { return 9; }
int cuMemFree_v2(void) { return 7; }

void *find_own(void *handle) {
    // Not a tail call, or this library would not be the caller.
    void *volatile found = dlsym(handle, "cudnnCreate");
    return found;
}
