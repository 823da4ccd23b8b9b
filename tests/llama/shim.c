/* Preloaded by a test, to make a real llama.cpp look like a release or a device that we lack. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

struct plan { size_t size; void *work; int threads; void *pool; bool (*callback)(void *); void *data; };

#if defined(ODD_BATCH)
struct batch { int32_t count; void *tokens, *embeddings, *positions, *counts, *sequences, *outputs; };
struct batch llama_batch_get_one(void *tokens, int32_t count) {
    static int8_t outputs[] = {1, 1, 1, 1};
    return (struct batch){count, tokens, .outputs = count <= 4 ? outputs : NULL};
}
#elif defined(ODD_TENSOR)
const char *ggml_get_name(void *tensor) {
    static _Thread_local char elsewhere[64];
    return strcpy(elsewhere, NEXT(ggml_get_name)(tensor));
}
#elif defined(ODD_PLAN)
void ggml_backend_cpu_set_abort_callback(void *backend, void *callback, void *data) {}
#elif defined(ODD_TICKS)
int ggml_graph_compute(void *graph, struct plan *plan) {
    for (int more = 0; more < 1000 && plan->callback; more++) plan->callback(plan->data);
    return NEXT(ggml_graph_compute)(graph, plan);
}
#elif defined(DEVICE)
const char *ggml_backend_name(void *backend) {
    const char *name = NEXT(ggml_backend_name)(backend);
    return strcmp(name, "CPU") ? name : "CUDA0";
}
const char *ggml_backend_dev_description(void *device) { return "NVIDIA H100 PCIe"; }
/* Nothing may be put between a device's ops. */
int ggml_graph_compute(void *graph, struct plan *plan) {
    if (plan->callback) abort();
    return NEXT(ggml_graph_compute)(graph, plan);
}
void ggml_backend_sched_set_eval_callback(void *scheduler, void *callback, void *data) {
    if (callback) abort();
}
/* It finishes 20 ms after the host has issued a step. */
void llama_synchronize(void *context) {
    usleep(20000);
    NEXT(llama_synchronize)(context);
}
#elif defined(HANGS)
int ggml_graph_compute(void *graph, struct plan *plan) {
    while (!access("hang", F_OK)) usleep(10000);
    return NEXT(ggml_graph_compute)(graph, plan);
}
#elif defined(ABORTS)
static bool is_asked_to(void *unused) { return !access("abort", F_OK); }
void ggml_backend_cpu_set_n_threads(void *backend, int threads) {
    void ggml_backend_cpu_set_abort_callback(void *, bool (*)(void *), void *);
    NEXT(ggml_backend_cpu_set_abort_callback)(backend, is_asked_to, NULL);
    NEXT(ggml_backend_cpu_set_n_threads)(backend, threads);
}
#endif
