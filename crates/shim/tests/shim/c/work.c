// Launches kernels. KERNEL is the path of one that takes as many microseconds as it is told to.
#include "common.h"
#include <sys/wait.h>

static CUfunction kernel;
static CUstream stream;

static void set_up(void) {
    static char code[4096];
    CUmodule module;
    CHECK(fread(code, 1, sizeof(code) - 1, fopen(KERNEL, "r")));
    enter();
    OK(cuModuleLoadData(&module, code) || cuModuleGetFunction(&kernel, module, "pause"));
    OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
}

static void launch(CUstream on, unsigned microseconds) {
    OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, on, (void *[]){&microseconds}, NULL));
}

// Takes that many MiB, then runs that many kernels of 5 ms.
static void kernels(char **arguments) {
    set_up();
    if (atol(arguments[0])) OK(cuMemAlloc(&(CUdeviceptr){0}, atol(arguments[0]) * MIB));
    printf("ready\n");
    getchar();
    for (long left = atol(arguments[1]); left; left--) launch(stream, 5000);
    OK(cuCtxSynchronize());
    printf("done\n");
}

// For ever captures graphs of 10 ms and launches them, so each capture begins with work in flight.
static void graphs(char **arguments) {
    set_up();
    printf("ready\n");
    getchar();
    for (;;) {
        CUgraph graph;
        CUgraphExec ready;
        OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
        for (int i = 0; i < 10; i++) launch(stream, 1000);
        // Work that is not captured, and time for the shim's threads to look.
        launch(CU_STREAM_PER_THREAD, 1000);
        usleep(2000);
        OK(cuStreamEndCapture(stream, &graph));
        OK(cuGraphInstantiate(&ready, graph, 0));
        for (int i = 0; i < 10; i++) OK(cuGraphLaunch(ready, stream));
    }
}

static void resets(char **arguments) {
    for (int round = 0; round < 10; round++) {
        set_up();
        for (int i = 0; i < 4; i++) launch(stream, 5000);
        OK(cuDevicePrimaryCtxReset(0));
        usleep(10000);
    }
}

#define FASTEST_NANOSECONDS(calls, call) ({ \
    double fastest = 1e9; \
    for (int round = 0; round < 200; round++) { \
        double began = seconds(); \
        for (int i = 0; i < (calls); i++) call; \
        double took = seconds() - began; \
        fastest = took < fastest ? took : fastest; \
        OK(cuCtxSynchronize()); \
    } \
    fastest / (calls) * 1e9; \
})

// Prints the nanoseconds that a launch takes, and an allocation with its free among that many others.
static void overhead(char **arguments) {
    CUdeviceptr pointer;
    set_up();
    for (long left = atol(arguments[0]); left; left--) OK(cuMemAlloc(&pointer, 512));
    double launching = FASTEST_NANOSECONDS(500, launch(stream, 0));
    double allocating = FASTEST_NANOSECONDS(500, OK(cuMemAlloc(&pointer, 512) || cuMemFree(pointer)));
    printf("%.0f %.0f\n", launching, allocating);
}

static void launches(char **arguments) {
    set_up();
    printf("%.0f\n", FASTEST_NANOSECONDS(200, launch(stream, 0)));
}

// Prints the milliseconds until that many processes, started at once, have each allocated.
static void crowd(char **arguments) {
    int outcome;
    double began = seconds();
    for (long left = atol(arguments[0]); left; left--) {
        if (fork()) continue;
        enter();
        OK(cuMemAlloc(&(CUdeviceptr){0}, MIB));
        exit(0);
    }
    while (wait(&outcome) > 0) CHECK(outcome == 0);
    printf("%.0f\n", (seconds() - began) * 1000);
}

MAIN(COMMAND(kernels), COMMAND(graphs), COMMAND(resets), COMMAND(overhead), COMMAND(launches),
     COMMAND(crowd))
