/* Series, the sums of one label set; and StepBuffer, which holds a step's calls until it ends. */

enum { HOST_BRICK, THUNK, DEVICE_BRICK };
static const char *const SUM_NAMES[SUMS] = {
    "flops", "bytes", "elements", "bytes_in", "bytes_out", "count", "samples", "total_ns",
    "costed_ns", "floored_ns", "compute_bound_ns", "memory_bound_ns",
    "steps", "step_total_ns", "step_squares",
    "sequences", "context_tokens", "input_tokens", "output_tokens", "cached_tokens",
    "padding_tokens", "accepted_drafts", "rejected_drafts", "computing_ns", "moving_ns",
    "floored_steps", "detailed", "represented", "represented_ns", "represented_input_tokens",
    "represented_output_tokens", "represented_flops", "represented_bytes"};

typedef struct {
    PyObject_HEAD
    struct peaks peaks;
    Py_ssize_t last_cell; /* where it was last found in a step's cells */
    char sampled;
    struct sums sums;
} Series;

/* One step's calls of one series, each counted once. */
typedef struct { Series *series; uint64_t weight; bool is_brick; struct sums *sums; } Cell;

typedef struct {
    PyObject_HEAD
    PyObject *scope, *table, *calls;
    Cell *cells;
    Py_ssize_t cell_count;
    long long omitted, overhead_ns;
    int64_t calls_weight; /* what its outermost calls inherit; -1 outside a model */
    bool is_sealed;
    bool is_no_sample;    /* its calls that would stand for other steps' are not counted */
    void *lane;           /* of a plain step, for as long as that lane holds it */
} StepBuffer;

static PyTypeObject SeriesType;

static PyObject *from_wide(wide value) {
    if (!(value >> 64)) return PyLong_FromUnsignedLongLong((uint64_t)value);
    char digits[33];
    snprintf(digits, sizeof digits, "%llx%016llx", (unsigned long long)(value >> 64),
             (unsigned long long)value);
    return PyLong_FromString(digits, NULL, 16);
}

static PyObject *floor_or_none(const struct sums *sums) {
    return sums->known & BIT(FLOOR) ? PyFloat_FromDouble(sums->floor_ns) : Py_NewRef(Py_None);
}

/* Takes the reference to `item`, which may be NULL after an error. */
static void append_or_clear(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *Series_add(Series *self, PyObject *value) {
    int64_t ns = PyLong_AsLongLong(value);
    if (ns == -1 && PyErr_Occurred()) return NULL;
    add_duration(&self->sums, ns > 0 ? ns : 0, 1);
    Py_RETURN_NONE;
}

static PyObject *Series_read(Series *self, PyObject *UNUSED(ignored)) {
    struct sums sums = self->sums; /* copied first: allocating may let another thread run */
    PyObject *totals = PyDict_New(), *buckets = PyList_New(0);
    for (int which = 0; totals && which < SUMS; which++) {
        if (!sums.of[which] && !(sums.known & BIT(which))) continue;
        PyObject *sum = from_wide(sums.of[which]);
        if (!sum || PyDict_SetItemString(totals, SUM_NAMES[which], sum) < 0) Py_CLEAR(totals);
        Py_XDECREF(sum);
    }
    for (int bucket = 0; totals && buckets && bucket < BUCKETS; bucket++)
        if (sums.buckets[bucket])
            append_or_clear(&buckets, Py_BuildValue("iK", bucket,
                                                    (unsigned long long)sums.buckets[bucket]));
    return Py_BuildValue("NNLLN", totals, floor_or_none(&sums), (long long)sums.min_ns,
                         (long long)sums.max_ns, buckets);
}

static PyObject *module_freeze(PyObject *UNUSED(module), PyObject *args) {
    PyObject *live;
    int clear;
    if (!PyArg_ParseTuple(args, "O!p", &PyTuple_Type, &live, &clear)) return NULL;
    PyObject *copies = PyList_New(0);
    for (Py_ssize_t at = 0; copies && at < PyTuple_GET_SIZE(live); at++)
        append_or_clear(&copies, PyObject_TypeCheck(PyTuple_GET_ITEM(live, at), &SeriesType)
                                     ? (PyObject *)PyObject_New(Series, &SeriesType)
                                     : PyErr_Format(PyExc_TypeError, "only a Series can be frozen"));
    /* Nothing is allocated from here on, so no step can end between two of them. */
    for (Py_ssize_t at = 0; copies && at < PyTuple_GET_SIZE(live); at++) {
        Series *series = (Series *)PyTuple_GET_ITEM(live, at);
        memcpy(&((Series *)PyList_GET_ITEM(copies, at))->peaks, &series->peaks,
               sizeof(Series) - offsetof(Series, peaks));
        if (clear) memset(&series->sums, 0, sizeof series->sums);
    }
    return copies;
}

static PyTypeObject SeriesType = {
    TYPE(Series, Py_TPFLAGS_BASETYPE), .tp_new = PyType_GenericNew,
    .tp_methods = (PyMethodDef[]){METHOD("add", Series_add, METH_O),
                                  METHOD("read", Series_read, METH_NOARGS), {0}},
    .tp_members = (PyMemberDef[]){MEMBER_AT(Series, "peak_flops", peaks.flops, T_DOUBLE, 0),
                                  MEMBER_AT(Series, "peak_bytes", peaks.bytes, T_DOUBLE, 0),
                                  MEMBER(Series, sampled, T_BOOL, 0), {0}}};

/* ---- StepBuffer ---- */

static int StepBuffer_init(StepBuffer *self, PyObject *args, PyObject *UNUSED(kwargs)) {
    PyObject *scope, *table;
    if (!PyArg_ParseTuple(args, "OO!", &scope, &PyDict_Type, &table)) return -1;
    Py_XSETREF(self->scope, Py_NewRef(scope));
    Py_XSETREF(self->table, Py_NewRef(table));
    self->calls_weight = -1;
    return 0;
}

static void StepBuffer_dealloc(StepBuffer *self) {
    for (Py_ssize_t at = 0; at < self->cell_count; at++) {
        Py_DECREF(self->cells[at].series);
        PyMem_Free(self->cells[at].sums);
    }
    if (self->cells) PyMem_Free(self->cells);
    Py_XDECREF(self->scope);
    Py_XDECREF(self->table);
    Py_XDECREF(self->calls);
    Py_TYPE(self)->tp_free(self);
}

static struct sums *cell_sums(StepBuffer *step, Series *series, uint64_t weight, bool is_brick) {
    Py_ssize_t count = step->cell_count, at = series->last_cell;
#define IS_AT(at) (step->cells[at].series == series && step->cells[at].weight == weight)
    if (at < count && IS_AT(at)) return step->cells[at].sums;
    for (at = 0; at < count && !IS_AT(at);) at++;
#undef IS_AT
    if (at == count) {
        Cell *cells = count % 16 ? step->cells : PyMem_Realloc(step->cells, (count + 16) * sizeof(Cell));
        if (cells) step->cells = cells;
        struct sums *sums = cells ? PyMem_Calloc(1, sizeof(struct sums)) : NULL;
        if (!sums) return (struct sums *)PyErr_NoMemory();
        cells[step->cell_count++] = (Cell){(Series *)Py_NewRef(series), weight, is_brick, sums};
    }
    return step->cells[series->last_cell = at].sums;
}

static void seal(StepBuffer *step) {
    for (Py_ssize_t at = 0; !step->is_sealed && at < step->cell_count; at++)
        if (!step->is_no_sample || step->cells[at].weight == 1)
            add_steps_calls(&step->cells[at].series->sums, step->cells[at].sums, step->cells[at].weight);
    step->is_sealed = true;
}

static PyObject *StepBuffer_seal(StepBuffer *self, PyObject *UNUSED(ignored)) {
    seal(self);
    struct sums bricks = {0};
    PyObject *totals = PyList_New(0), *cost[COSTS];
    for (Py_ssize_t at = 0; totals && at < self->cell_count; at++) {
        Cell *cell = &self->cells[at];
        if (cell->is_brick) add_steps_calls(&bricks, cell->sums, 1);
        append_or_clear(&totals, Py_BuildValue("ONN", cell->series, from_wide(cell->sums->of[COUNT]),
                                               from_wide(cell->sums->of[TOTAL])));
    }
    for (int which = 0; which < COSTS; which++)
        cost[which] = bricks.known & BIT(which) ? from_wide(bricks.of[which]) : Py_NewRef(Py_None);
    return Py_BuildValue("NN(NNNNN)N", self->calls ? Py_NewRef(self->calls) : PyList_New(0), totals,
                         cost[0], cost[1], cost[2], cost[3], cost[4], floor_or_none(&bricks));
}

static PyTypeObject StepBufferType = {
    TYPE(StepBuffer, Py_TPFLAGS_BASETYPE), .tp_new = PyType_GenericNew,
    .tp_init = (initproc)StepBuffer_init, .tp_dealloc = (destructor)StepBuffer_dealloc,
    .tp_methods = (PyMethodDef[]){METHOD("seal", StepBuffer_seal, METH_NOARGS), {0}},
    .tp_members = (PyMemberDef[]){MEMBER(StepBuffer, scope, T_OBJECT, READONLY),
                                  MEMBER(StepBuffer, calls, T_OBJECT, READONLY),
                                  MEMBER(StepBuffer, omitted, T_LONGLONG, READONLY),
                                  MEMBER(StepBuffer, is_no_sample, T_BOOL, 0),
                                  MEMBER(StepBuffer, overhead_ns, T_LONGLONG, 0), {0}}};
