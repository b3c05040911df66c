// Stands for a sandbox in which no page's protection can be changed.
int mprotect(void) { return -1; }
