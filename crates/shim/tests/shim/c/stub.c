// A library that loads the driver when it is first called, through a function of the same name.
#include <dlfcn.h>

int cuInit(unsigned flags) {
    return ((int (*)(unsigned))dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuInit"))(flags);
}

int start(void) { return cuInit(0); }
