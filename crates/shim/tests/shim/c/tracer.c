// A library that a program links to so as to see its dlopen calls, as sanitizers do.
#include "common.h"

void *dlopen(const char *path, int flags) {
    puts(path);
    return ((typeof(&dlopen))dlsym(RTLD_NEXT, "dlopen"))(path, flags);
}
