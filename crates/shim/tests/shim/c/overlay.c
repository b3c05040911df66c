// Wraps dlsym, and asks no wrapper for the real one: it finds glibc's by its distance from dlclose,
// which the test gives in DISTANCE.
#include "common.h"

void *dlsym(void *handle, const char *name) {
    return ((typeof(&dlsym))((char *)dlclose + atol(getenv("DISTANCE"))))(handle, name);
}
