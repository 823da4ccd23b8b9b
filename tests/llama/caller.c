/* A program of a user's own: it runs a good batch, and one that llama.cpp refuses. */
#include <stdint.h>
#include <stdio.h>

struct options { int64_t opaque[64]; };
struct batch { int32_t count, *tokens; float *embeddings; int32_t *positions, *counts, **sequences; int8_t *outputs; };

struct options llama_model_default_params(void), llama_context_default_params(void);
void *llama_model_load_from_file(const char *, struct options), *llama_init_from_model(void *, struct options);
void llama_backend_init(void), llama_free(void *);
int32_t llama_decode(void *, struct batch);

int main(int count, char **words) {
    void (*volatile deleter)(void *) = llama_free; /* as a std::unique_ptr would hold it */
    llama_backend_init();
    void *model = llama_model_load_from_file(words[1], llama_model_default_params());
    void *context = llama_init_from_model(model, llama_context_default_params());
    int32_t tokens[] = {1, 100, 101, 102}, no_such_sequence = 1000;
    printf("%d\n", llama_decode(context, (struct batch){4, tokens}));
    printf("%d\n", llama_decode(context, (struct batch){3, tokens + 1}));
    if (count > 2)
        printf("%d\n", llama_decode(context, (struct batch){1, tokens, .counts = tokens, .sequences = &(int32_t *){&no_such_sequence}}));
    deleter(context);
}
