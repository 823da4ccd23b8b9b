/* What we call of llama.cpp, the layouts that we rely on, and the checks of those layouts. */

struct tensor {
    int type;
    void *buffer;
    int64_t shape[4]; /* the innermost dimension comes first */
    size_t strides[4];
    int op;
    int32_t parameters[16], flags;
    struct tensor *sources[10], *viewed;
    size_t offset;
    void *data;
    char name[64];
};

/* It is passed by value. The spare part carries along any field that a later release adds. */
struct batch {
    int32_t count, *tokens;
    float *embeddings;
    int32_t *positions, *sequence_counts, **sequences;
    int8_t *outputs;
    void *spare[9];
};

struct plan {
    size_t work_bytes;
    void *work;
    int threads;
    void *pool;
    bool (*after_op)(void *); /* ggml's abort callback */
    void *after_op_data;
};

struct arena { size_t size; void *memory; bool has_no_data; };
struct embedding { const float *data; size_t rows, width; };

/* A library that lacks one of these is left alone. */
#define NEEDED(F)                                                                       \
    F(struct batch, llama_batch_get_one, int32_t *, int32_t)                            \
    F(void *, llama_get_model, void *)                                                  \
    F(void *, llama_get_memory, void *)                                                 \
    F(int32_t, llama_memory_seq_pos_max, void *, int32_t)                               \
    F(uint32_t, llama_n_ctx, void *)                                                    \
    F(int32_t, llama_n_threads, void *)                                                 \
    F(int32_t, llama_n_threads_batch, void *)                                           \
    F(int32_t, llama_model_n_swa, void *)                                               \
    F(bool, llama_model_has_encoder, void *)                                            \
    F(int32_t, llama_model_desc, void *, char *, size_t)                                \
    F(int32_t, llama_model_meta_val_str, void *, const char *, char *, size_t)

/* Without one of these, there are steps but no ops or costs. */
#define FOR_OPS(F)                                                                      \
    F(void *, ggml_init, struct arena)                                                  \
    F(void, ggml_free, void *)                                                          \
    F(size_t, ggml_tensor_overhead, void)                                               \
    F(struct tensor *, ggml_new_tensor_2d, void *, int, int64_t, int64_t)               \
    F(struct tensor *, ggml_mul_mat, void *, struct tensor *, struct tensor *)          \
    F(struct tensor *, ggml_transpose, void *, struct tensor *)                         \
    F(void, ggml_set_output, struct tensor *)                                           \
    F(const char *, ggml_get_name, struct tensor *)                                     \
    F(const char *, ggml_op_name, int)                                                  \
    F(const char *, ggml_op_desc, struct tensor *)                                      \
    F(const char *, ggml_type_name, int)                                                \
    F(size_t, ggml_type_size, int)                                                      \
    F(int64_t, ggml_blck_size, int)                                                     \
    F(void *, ggml_new_graph_custom, void *, size_t, bool)                              \
    F(int, ggml_graph_n_nodes, void *)                                                  \
    F(struct tensor *, ggml_graph_node, void *, int)                                    \
    F(void *, ggml_backend_sched_get_tensor_backend, void *, struct tensor *)           \
    F(const char *, ggml_backend_name, void *)                                          \
    F(void *, ggml_backend_get_device, void *)                                          \
    F(const char *, ggml_backend_dev_description, void *)                               \
    F(void *, ggml_backend_dev_backend_reg, void *)                                     \
    F(void *, ggml_backend_reg_get_proc_address, void *, const char *)                  \
    F(void *, ggml_backend_dev_init, void *, const char *)                              \
    F(void, ggml_backend_free, void *)

/* Calls of these come to `on_NAME`, wherever the release has them. */
#define HOOKED(F)                                                                       \
    F(int32_t, llama_decode, void *, struct batch)                                      \
    F(int32_t, llama_encode, void *, struct batch)                                      \
    F(int32_t, llama_process, void *, int, void *)                                      \
    F(void, llama_batch_ext_clear, void *)                                              \
    F(void, llama_batch_ext_free, void *)                                               \
    F(int32_t, llama_batch_ext_add, void *, int32_t)                                    \
    F(int32_t, llama_batch_ext_add_token, void *, int32_t, int32_t)                     \
    F(int32_t, llama_batch_ext_add_embd, void *, int32_t, struct embedding)             \
    F(int32_t, llama_batch_ext_add_embd_row, void *, int32_t, int32_t)                  \
    F(bool, llama_batch_ext_set_pos, void *, int32_t, const int32_t *)                  \
    F(bool, llama_batch_ext_set_output_logits, void *, int32_t, bool)                   \
    F(bool, llama_batch_ext_set_output_embd, void *, int32_t, bool)                     \
    F(void, llama_synchronize, void *)                                                  \
    F(float *, llama_get_logits_ith, void *, int32_t)                                   \
    F(int32_t, llama_get_sampled_token_ith, void *, int32_t)                            \
    F(float *, llama_get_embeddings_ith, void *, int32_t)                               \
    F(float *, llama_get_embeddings_seq, void *, int32_t)                               \
    F(void, llama_sampler_apply, void *, void *)                                        \
    F(void, llama_sampler_accept, void *, int32_t)                                      \
    F(void, llama_sampler_reset, void *)                                                \
    F(void, llama_sampler_free, void *)                                                 \
    F(bool, llama_set_sampler, void *, int32_t, void *)                                 \
    F(void, llama_memory_seq_cp, void *, int32_t, int32_t, int32_t, int32_t)            \
    F(void, llama_free, void *)                                                         \
    F(int, ggml_backend_sched_graph_compute_async, void *, void *)                      \
    F(int, ggml_backend_graph_compute_async, void *, void *)                            \
    F(int, ggml_graph_compute, void *, struct plan *)                                   \
    F(void, ggml_barrier, void *)

#define POINTER(result, name, ...) result (*name)(__VA_ARGS__);
static struct { NEEDED(POINTER) FOR_OPS(POINTER) HOOKED(POINTER) } real;

#define DECLARE_HOOK(result, name, ...) static result on_##name(__VA_ARGS__);
HOOKED(DECLARE_HOOK)

static bool has_usual_batch(void) {
    int32_t tokens[3];
    struct batch made = real.llama_batch_get_one(tokens, 3);
    return made.count == 3 && made.tokens == tokens && !made.embeddings && !made.positions &&
           !made.sequence_counts && !made.sequences && !made.outputs;
}

/* Has the library build a product, and looks for each field where we expect it. */
static bool has_usual_tensor(void *arena) {
    enum { F32, F16, OUTPUT_FLAG = 2 };
    if (real.ggml_tensor_overhead() < sizeof(struct tensor)) return false;
    struct tensor *weight = real.ggml_new_tensor_2d(arena, F16, 32, 7);
    struct tensor *input = real.ggml_new_tensor_2d(arena, F32, 32, 5);
    struct tensor *product = real.ggml_mul_mat(arena, weight, input);
    struct tensor *view = real.ggml_transpose(arena, input);
    real.ggml_set_output(product);
    return real.ggml_get_name(product) == product->name && weight->type == F16 &&
           product->shape[0] == 7 && product->shape[1] == 5 && weight->strides[1] == 64 &&
           product->flags == OUTPUT_FLAG && product->sources[0] == weight &&
           product->sources[1] == input && !product->sources[2] && !product->viewed &&
           view->viewed == input && input->data && view->data == input->data && !input->op &&
           product->op > 0 && product->op < view->op &&
           !strcmp(real.ggml_op_name(product->op), "MUL_MAT");
}
