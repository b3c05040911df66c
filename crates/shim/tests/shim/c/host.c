// Loads libraries as interpreters and plugin hosts do. It takes pairs of a step and its argument.
#include "common.h"
#include <link.h>

static void *library;

static void *symbol(void *handle, const char *name) {
    void *found = dlsym(handle, name);
    if (!found) FAIL("%s", dlerror());
    return found;
}

static void load(const char *how, const char *path) {
    Lmid_t namespace = LM_ID_NEWLM;
    if (!strcmp(how, "beside")) OK(dlinfo(library, RTLD_DI_LMID, &namespace));
    if (!strcmp(how, "open")) library = dlopen(path, RTLD_NOW);
    else if (!strcmp(how, "deep")) library = dlopen(path, RTLD_NOW | RTLD_DEEPBIND);
    else if (!strcmp(how, "deep-lazy")) library = dlopen(path, RTLD_LAZY | RTLD_DEEPBIND);
    else if (!strcmp(how, "deep-by-libdl"))
        library = ((typeof(&dlopen))symbol(dlopen("libdl.so.2", RTLD_NOW), "dlopen"))(path, RTLD_NOW | RTLD_DEEPBIND);
    else if (!strcmp(how, "namespace-by-libdl"))
        library = ((typeof(&dlmopen))symbol(dlopen("libdl.so.2", RTLD_NOW), "dlmopen"))(namespace, path, RTLD_NOW);
    else library = dlmopen(namespace, path, RTLD_NOW);
    if (!library) FAIL("%s", dlerror());
}

// Whether the loader still uses the symbol table in the library's own file.
static int is_untouched(void *handle) {
    struct link_map *map;
    OK(dlinfo(handle, RTLD_DI_LINKMAP, &map));
    ElfW(Dyn) *entry = map->l_ld;
    while (entry->d_tag != DT_SYMTAB) entry++;
    return dladdr((void *)entry->d_un.d_ptr, &(Dl_info){0}) != 0;
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (arguments++; *arguments; arguments += 2) {
        const char *step = arguments[0], *argument = arguments[1];
        if (!strcmp(step, "call")) ((int (*)(void))symbol(library, argument))();
        else if (!strcmp(step, "status")) printf("%d\n", ((int (*)(int *))symbol(library, argument))(&(int){0}));
        else if (!strcmp(step, "hooked")) printf("%d\n", is_hook(symbol(library, argument)));
        else if (!strcmp(step, "untouched")) printf("%d\n", is_untouched(dlopen(argument, RTLD_NOW)));
        else if (!strcmp(step, "by-libdl")) {
            typeof(&dlsym) glibcs = symbol(dlopen("libdl.so.2", RTLD_NOW), "dlsym");
            printf("%d\n", is_hook(glibcs(dlopen("libcuda.so.1", RTLD_NOW), argument)));
        } else if (!strcmp(step, "churn"))
            for (int i = 0; i < 40; i++) load("namespace", argument), OK(dlclose(library));
        else if (!strcmp(step, "another")) CHECK(dlmopen(LM_ID_NEWLM, argument, RTLD_NOW));
        else load(step, argument);
    }
}
