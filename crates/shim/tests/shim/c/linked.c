// A library that links to the driver, and looks its functions up as well.
#define _GNU_SOURCE
#include <dlfcn.h>

void *find(const char *name) {
    // Not a tail call, or this library would not be the caller.
    void *volatile found = dlsym(RTLD_DEFAULT, name);
    return found;
}
