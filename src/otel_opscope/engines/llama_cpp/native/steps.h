/* Steps, and the calls that show which sequence got a token and when it was done with.
 *
 * This only says what happened. replay.py makes kinds of step, tokens and requests of it.
 */

enum { MAX_SEQUENCES = 1024, MAX_BATCHES = 64, FIRST_DETAILS = 256, NO_POSITION = -1 };
enum detailing { PLAIN, TIMED, NOT_TIMED };

struct token { int32_t sequence, position, is_output; };
struct row { int32_t sequence, first, count, outputs; };

struct step_event {
    struct event event;
    int64_t detailing, overhead_ns, has_prompt, thread;
    struct work work;
    struct row rows[MAX_SEQUENCES];
};

struct opened_event {
    struct event event;
    int64_t cache_tokens, window, has_encoder, threads;
    char name[128], description[128];
};

struct context {
    void *theirs, *memory;
    int64_t index, window, since_detail[2];
    bool is_announced, awaits_device;
    struct buffer tokens; /* of the latest batch */
    int32_t token_count, sequence_end, embedded;
    int16_t row_of[MAX_SEQUENCES]; /* counted from 1 */
    void *_Atomic samplers[MAX_SEQUENCES]; /* that took each sequence's last token */
    struct step_event step;
    struct detail detail;
};

/* A context is never freed, so that other threads may look through these without a lock. */
static struct context *_Atomic contexts[MAX_CONTEXTS];
static bool follows_all;

/* An output has been read. Once a token is chosen from it, that is the next one that a sampler accepts. */
static _Thread_local struct { struct context *context; int32_t index; bool has_chosen; int64_t since_ns; } sampling;

#define EACH_CONTEXT(each) \
    for (struct context *each, *_Atomic *at = contexts; ring && at < contexts + MAX_CONTEXTS && (each = *at); at++)

static struct context *find_context(void *theirs) {
    EACH_CONTEXT(each) if (each->theirs == theirs) return each;
    return NULL;
}

static struct context *open_context(void *theirs) {
    pthread_mutex_lock(&writers_lock);
    int at = 0;
    while (at < MAX_CONTEXTS && contexts[at] && contexts[at]->theirs) at++;
    if (at == MAX_CONTEXTS) ring->problems |= MANY_CONTEXTS;
    struct context *self = at == MAX_CONTEXTS ? NULL : contexts[at] ? contexts[at] : calloc(1, sizeof *self);
    if (self) {
        self->theirs = theirs, self->index = self->detail.context = at, contexts[at] = self;
        ring->lanes[at][0] = ring->lanes[at][1] = (struct lane){FIRST_DETAILS, 1, 0};
        redirect_calls();
    }
    pthread_mutex_unlock(&writers_lock);
    return self;
}

static void tell(struct context *self, enum event_type type, int64_t sequence, int64_t start_ns, int64_t end_ns) {
    emit(&(struct event){type, sizeof(struct event), self->index, sequence, start_ns, end_ns});
}

static void close_context(struct context *self) {
    tell(self, CLOSED, 0, 0, 0);
    free(self->tokens.data), free_detail(&self->detail);
    pthread_mutex_lock(&writers_lock);
    memset(self, 0, sizeof *self);
    pthread_mutex_unlock(&writers_lock);
}

static void announce(struct context *self) {
    void *model = real.llama_get_model(self->theirs);
    self->memory = real.llama_get_memory(self->theirs), self->window = real.llama_model_n_swa(model);
    int32_t decoding = real.llama_n_threads(self->theirs), reading = real.llama_n_threads_batch(self->theirs);
    struct opened_event made = {
        .event = {.type = OPENED, .size = sizeof made, .context = self->index},
        .cache_tokens = self->memory ? real.llama_n_ctx(self->theirs) : 0,
        .window = self->window,
        .has_encoder = real.llama_model_has_encoder(model),
        .threads = decoding > reading ? decoding : reading};
    real.llama_model_meta_val_str(model, "general.name", made.name, sizeof made.name);
    real.llama_model_desc(model, made.description, sizeof made.description);
    self->is_announced = emit(&made.event);
}

/* The context, with room for the batch's tokens. NULL if this step is not ours to count. */
static struct context *context_for(void *theirs, int32_t count) {
    if (!ring || !theirs || count <= 0) return NULL;
    struct context *self = find_context(theirs);
    if (!self && !follows_all) return NULL;
    if (!self) self = open_context(theirs);
    if (self && !self->is_announced) announce(self);
    if (!self || !self->is_announced || !reserve(&self->tokens, count * sizeof(struct token))) {
        ring->lost_steps++;
        return NULL;
    }
    self->token_count = count;
    return self;
}

/* Gathers the tokens into a row for each sequence. Returns how many, or 0 for a bad batch. */
static int gather_rows(struct context *self) {
    struct row *rows = self->step.rows;
    const struct token *tokens = self->tokens.data, *token = tokens;
    int count = 0;
    for (; token < tokens + self->token_count; token++) {
        int32_t sequence = token->sequence;
        if (sequence < 0 || sequence >= MAX_SEQUENCES) break;
        if (!self->row_of[sequence]) rows[count] = (struct row){sequence, token->position, 0, 0}, self->row_of[sequence] = ++count;
        struct row *row = &rows[self->row_of[sequence] - 1];
        row->count++, row->outputs += token->is_output;
    }
    for (struct row *row = rows; row < rows + count; row++) {
        self->row_of[row->sequence] = 0, self->samplers[row->sequence] = NULL;
        if (row->sequence >= self->sequence_end) self->sequence_end = row->sequence + 1;
    }
    return token == tokens + self->token_count ? count : 0;
}

static bool begin_step(struct context *self) {
    static _Thread_local int64_t thread;
    struct step_event *step = &self->step;
    int count = gather_rows(self);
    if (!count) { /* llama.cpp will refuse it too */
        self->token_count = 0;
        return false;
    }
    step->work = (struct work){0}, step->has_prompt = false, step->overhead_ns = 0;
    for (struct row *row = step->rows; row < step->rows + count; row++) step->has_prompt |= row->outputs != row->count;
    step->thread = thread ? thread : (thread = syscall(SYS_gettid));
    step->event = (struct event){STEP, (char *)(step->rows + count) - (char *)step, self->index, 0, now(), 0};
    sampling.context = NULL, self->embedded = -1, detail = NULL, step->detailing = PLAIN;
    struct lane *lane = &ring->lanes[self->index][step->has_prompt];
    if (lane->left > 0 && ++self->since_detail[step->has_prompt] >= lane->gap && has_room(RING_BYTES / 8, true)) {
        lane->left--;
        self->since_detail[step->has_prompt] = 0;
        step->detailing = begin_detail(&self->detail) ? TIMED : PLAIN;
    }
    lane->open_since_ns = step->event.start_ns;
    return true;
}

/* Only for a batch that has run: asking after a sequence that does not exist would abort the program. */
static void add_up_work(struct context *self) {
    struct step_event *step = &self->step;
    void *memory = real.llama_get_memory(self->theirs);
    for (struct row *row = step->rows; (char *)row < (char *)step + step->event.size; row++) {
        if (row->first < 0 && memory) row->first = real.llama_memory_seq_pos_max(memory, row->sequence) + 1 - row->count;
        if (row->first < 0) row->first = 0;
        add_sequence(&step->work, (int64_t)row->first + row->count, row->count, self->window);
        if (!memory) step->work.pairs += causal_pairs(row->count - 1, 0); /* an encoder sees both ways */
        step->work.logit_rows += row->outputs;
    }
}

static int32_t end_step(struct context *self, int32_t status) {
    struct step_event *step = &self->step;
    step->event.end_ns = now(), step->event.sequence = status;
    if (!status) add_up_work(self);
    if (step->detailing) {
        step->detailing = end_detail(&self->detail, status) ? TIMED : NOT_TIMED;
        step->overhead_ns = self->detail.overhead_ns;
    }
    self->awaits_device = self->detail.is_on_device;
    emit(&step->event);
    ring->lanes[self->index][0].open_since_ns = ring->lanes[self->index][1].open_since_ns = 0;
    return status;
}

/* ---- Batches that are passed by value ---- */

static struct context *begin_batch(void *theirs, const struct batch *batch) {
    struct context *self = context_for(theirs, batch->count);
    for (int32_t at = 0; self && at < batch->count; at++)
        ((struct token *)self->tokens.data)[at] = (struct token){
            batch->sequences && batch->sequences[at] ? batch->sequences[at][0] : 0,
            batch->positions ? batch->positions[at] : NO_POSITION,
            batch->outputs ? batch->outputs[at] != 0 : at == batch->count - 1};
    return self && begin_step(self) ? self : NULL;
}

/* The batch's spare part is whatever follows it on the caller's stack. */
#define READS_SPARE_PART __attribute__((no_sanitize_address))

READS_SPARE_PART static int32_t on_llama_decode(void *theirs, struct batch batch) {
    struct context *self = begin_batch(theirs, &batch);
    int32_t status = real.llama_decode(theirs, batch);
    return self ? end_step(self, status) : status;
}

READS_SPARE_PART static int32_t on_llama_encode(void *theirs, struct batch batch) {
    struct context *self = begin_batch(theirs, &batch);
    int32_t status = real.llama_encode(theirs, batch);
    return self ? end_step(self, status) : status;
}

/* ---- Later releases' batches are opaque, so we keep a copy of what their setters are given ---- */

static struct mirror { void *_Atomic theirs; struct buffer tokens; int32_t count; } mirrors[MAX_BATCHES];

static struct mirror *find_mirror(void *theirs) {
    for (struct mirror *each = mirrors; each < mirrors + MAX_BATCHES; each++)
        if (each->theirs == theirs) return each;
    return NULL;
}

static int32_t mirror_added(void *theirs, int32_t sequence, int32_t at) {
    struct mirror *mirror = find_mirror(theirs);
    for (struct mirror *each = mirrors; !mirror && each < mirrors + MAX_BATCHES; each++)
        if (atomic_compare_exchange_strong(&each->theirs, &(void *){NULL}, theirs)) mirror = each;
    if (!mirror || at < 0) return at;
    /* A gap means a setter that we do not know. The batch stays unknown until it is cleared. */
    bool follows = at == mirror->count && reserve(&mirror->tokens, ((at | 511) + 1) * sizeof(struct token));
    if (follows) ((struct token *)mirror->tokens.data)[at] = (struct token){sequence, NO_POSITION, false};
    mirror->count = follows ? at + 1 : -1;
    return at;
}

static struct token *mirrored_token(void *theirs, int32_t at) {
    struct mirror *mirror = find_mirror(theirs);
    return mirror && at >= 0 && at < mirror->count ? (struct token *)mirror->tokens.data + at : NULL;
}

static bool mirror_output(void *theirs, int32_t at, bool is_output, bool is_set) {
    struct token *token = mirrored_token(theirs, at);
    if (token && is_set) token->is_output = is_output;
    return is_set;
}

static int32_t on_llama_batch_ext_add(void *batch, int32_t sequence) {
    return mirror_added(batch, sequence, real.llama_batch_ext_add(batch, sequence));
}

static int32_t on_llama_batch_ext_add_token(void *batch, int32_t sequence, int32_t token) {
    return mirror_added(batch, sequence, real.llama_batch_ext_add_token(batch, sequence, token));
}

static int32_t on_llama_batch_ext_add_embd(void *batch, int32_t sequence, struct embedding embedding) {
    return mirror_added(batch, sequence, real.llama_batch_ext_add_embd(batch, sequence, embedding));
}

static int32_t on_llama_batch_ext_add_embd_row(void *batch, int32_t sequence, int32_t row) {
    return mirror_added(batch, sequence, real.llama_batch_ext_add_embd_row(batch, sequence, row));
}

static bool on_llama_batch_ext_set_pos(void *batch, int32_t at, const int32_t *position) {
    bool is_set = real.llama_batch_ext_set_pos(batch, at, position);
    struct token *token = mirrored_token(batch, at);
    if (token && is_set && position) token->position = *position;
    return is_set;
}

static bool on_llama_batch_ext_set_output_logits(void *batch, int32_t at, bool value) {
    return mirror_output(batch, at, value, real.llama_batch_ext_set_output_logits(batch, at, value));
}

static bool on_llama_batch_ext_set_output_embd(void *batch, int32_t at, bool value) {
    return mirror_output(batch, at, value, real.llama_batch_ext_set_output_embd(batch, at, value));
}

static void on_llama_batch_ext_clear(void *batch) {
    struct mirror *mirror = find_mirror(batch);
    if (mirror) mirror->count = 0;
    real.llama_batch_ext_clear(batch);
}

static void on_llama_batch_ext_free(void *batch) {
    struct mirror *mirror = batch ? find_mirror(batch) : NULL;
    if (mirror) mirror->count = 0, mirror->theirs = NULL;
    real.llama_batch_ext_free(batch);
}

static int32_t on_llama_process(void *theirs, int type, void *batch) {
    struct mirror *mirror = batch ? find_mirror(batch) : NULL;
    struct context *self = context_for(theirs, mirror ? mirror->count : 0);
    if (self) memcpy(self->tokens.data, mirror->tokens.data, mirror->count * sizeof(struct token));
    if (self && !begin_step(self)) self = NULL;
    int32_t status = real.llama_process(theirs, type, batch);
    if (ring && !status && (!mirror || mirror->count <= 0)) {
        ring->problems |= ODD_BATCH;
        ring->lost_steps++;
    }
    return self ? end_step(self, status) : status;
}

/* ---- Outputs. Reading one waits for a device, which is where its step ends ---- */

static struct context *after_waiting(void *theirs) {
    struct context *self = theirs ? find_context(theirs) : NULL;
    if (self && self->awaits_device) self->awaits_device = false, tell(self, WAITED, 0, 0, now());
    return self;
}

/* An index below 0 counts the outputs from the end. The answer is -1 if there is no such token. */
static int32_t sequence_at(const struct context *self, int32_t index) {
    const struct token *tokens = self->tokens.data;
    for (int32_t at = self->token_count - 1; index < 0 && at >= 0; at--)
        if (tokens[at].is_output && !++index) return tokens[at].sequence;
    return index >= 0 && index < self->token_count ? tokens[index].sequence : -1;
}

static void note_sampling(void *theirs, int32_t index, bool has_chosen) {
    struct context *self = after_waiting(theirs);
    if (self != sampling.context || index != sampling.index) sampling.since_ns = now(), sampling.has_chosen = false;
    sampling.context = self, sampling.index = index, sampling.has_chosen |= has_chosen;
}

static void note_embedding(struct context *self, int32_t sequence) {
    if (sequence >= 0 && sequence != self->embedded) tell(self, EMBEDDED, self->embedded = sequence, 0, 0);
}

static void on_llama_synchronize(void *theirs) {
    real.llama_synchronize(theirs);
    after_waiting(theirs);
}

static float *on_llama_get_logits_ith(void *theirs, int32_t index) {
    float *logits = real.llama_get_logits_ith(theirs, index);
    return note_sampling(theirs, index, false), logits;
}

static int32_t on_llama_get_sampled_token_ith(void *theirs, int32_t index) {
    int32_t token = real.llama_get_sampled_token_ith(theirs, index);
    return note_sampling(theirs, index, token >= 0), token; /* a back end may have sampled it */
}

static float *on_llama_get_embeddings_ith(void *theirs, int32_t index) {
    float *embedding = real.llama_get_embeddings_ith(theirs, index);
    struct context *self = after_waiting(theirs);
    if (self) note_embedding(self, sequence_at(self, index));
    return embedding;
}

static float *on_llama_get_embeddings_seq(void *theirs, int32_t sequence) {
    float *embedding = real.llama_get_embeddings_seq(theirs, sequence);
    struct context *self = after_waiting(theirs);
    if (self) note_embedding(self, sequence);
    return embedding;
}

/* ---- Samplers and sequences ---- */

/* A read alone makes no token: logits are also read afterwards, for their probabilities. */
static void on_llama_sampler_apply(void *sampler, void *candidates) {
    sampling.has_chosen = true;
    real.llama_sampler_apply(sampler, candidates);
}

/* Only the first after a choice is a new token. The rest are a chain's parts, or replay a prompt. */
static void on_llama_sampler_accept(void *sampler, int32_t token) {
    struct context *self = sampler && ring && sampling.has_chosen ? sampling.context : NULL;
    if (self) sampling.context = NULL;
    real.llama_sampler_accept(sampler, token);
    int32_t sequence = self ? sequence_at(self, sampling.index) : -1;
    if (sequence < 0) return;
    self->samplers[sequence] = sampler;
    tell(self, TOKEN, sequence, sampling.since_ns, now());
}

static void release_sampler(void *sampler) {
    EACH_CONTEXT(each) for (int sequence = 0; sampler && sequence < each->sequence_end; sequence++)
        if (each->samplers[sequence] == sampler) {
            each->samplers[sequence] = NULL;
            tell(each, RELEASED, sequence, false, 0);
        }
}

static void on_llama_sampler_reset(void *sampler) {
    sampling.context = NULL;
    release_sampler(sampler);
    real.llama_sampler_reset(sampler);
}

static void on_llama_sampler_free(void *sampler) {
    release_sampler(sampler);
    real.llama_sampler_free(sampler);
}

/* Later servers call this as a slot is taken and as it is released. */
static bool on_llama_set_sampler(void *theirs, int32_t sequence, void *sampler) {
    struct context *self = theirs ? find_context(theirs) : NULL;
    if (self) tell(self, RELEASED, sequence, true, 0);
    return real.llama_set_sampler(theirs, sequence, sampler);
}

/* That is how a request's further samples start. */
static void on_llama_memory_seq_cp(void *memory, int32_t from, int32_t to, int32_t first, int32_t end) {
    EACH_CONTEXT(each) if (memory && each->memory == memory) tell(each, COPIED, from, to, 0);
    real.llama_memory_seq_cp(memory, from, to, first, end);
}

static void on_llama_free(void *theirs) {
    struct context *self = theirs ? find_context(theirs) : NULL;
    if (self) close_context(self);
    real.llama_free(theirs);
}
