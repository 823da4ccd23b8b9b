/* Counts a native library's runs with no Python, if the shape of one input tells all about them. */

typedef struct {
    PyObject_HEAD
    PyObject *input_name, *masked_name, *by_shape, *costs, *unused[REFERENCE_COUNT - 4];
    long long until_chore_ns;
} KnownBatches;

static PyTypeObject KnownBatchesType = {
    REFERENCES(KnownBatches),
    .tp_members = (PyMemberDef[]){
        MEMBER(KnownBatches, input_name, T_OBJECT_EX, 0), MEMBER(KnownBatches, by_shape, T_OBJECT_EX, 0),
        MEMBER(KnownBatches, costs, T_OBJECT_EX, 0), MEMBER(KnownBatches, until_chore_ns, T_LONGLONG, 0),
        MEMBER(KnownBatches, masked_name, T_OBJECT, 0), {0}}};

/* The fields of a value in `by_shape`. */
enum {
    KNOWN_COUNTER, KNOWN_ROWS, KNOWN_OUTPUT, KNOWN_TOKENS, KNOWN_FLOPS, KNOWN_BYTES, TOKENS_FLOPS, TOKENS_BYTES,
    KNOWN_FIELDS
};

/* What one run's input says of its step. */
struct batch {
    StepCounter *counter;
    int64_t rows, tokens, padding, written;
    double flops, bytes;
};

HOT static int64_t count_nonzero(const Py_buffer *view) {
    int64_t count = 0;
    for (const char *item = view->buf, *end = item + view->len; item < end; item += view->itemsize) {
        int64_t bits = 0;
        if (view->itemsize == sizeof bits) memcpy(&bits, item, sizeof bits);
        else for (Py_ssize_t at = 0; at < view->itemsize; at++) bits |= item[at];
        count += bits != 0;
    }
    return count;
}

/* A mask with one row may stand for a whole batch, and then says nothing of its size. */
HOT static bool has_masks_shape(PyObject *masked, const Py_buffer *mask) {
    Py_buffer view;
    if (!PyObject_CheckBuffer(masked) || PyObject_GetBuffer(masked, &view, PyBUF_STRIDES) < 0) return false;
    bool fits = view.ndim >= mask->ndim;
    for (int at = 0; fits && at < mask->ndim; at++) fits = view.shape[at] == mask->shape[at];
    PyBuffer_Release(&view);
    return fits;
}

/* The shape of an array, or NULL. If it is the mask of another, this also sets the batch's tokens. */
HOT static PyObject *read_input(PyObject *array, PyObject *masked, struct batch *batch) {
    Py_buffer view;
    if (!PyObject_CheckBuffer(array) || PyObject_GetBuffer(array, &view, masked ? PyBUF_ND : PyBUF_STRIDES) < 0)
        return NULL;
    if (masked && view.itemsize)
        batch->tokens = count_nonzero(&view), batch->padding = view.len / view.itemsize - batch->tokens;
    PyObject *key = !masked || has_masks_shape(masked, &view) ? PyTuple_New(view.ndim) : NULL;
    for (int at = 0; key && at < view.ndim; at++) {
        PyObject *size = PyLong_FromSsize_t(view.shape[at]);
        if (size) PyTuple_SET_ITEM(key, at, size);
        else Py_CLEAR(key);
    }
    PyBuffer_Release(&view);
    return key;
}

/* False, perhaps with an error set, unless `batch` is filled. It then holds a reference to its counter. */
HOT static bool find_batch(KnownBatches *self, PyObject *feed, struct batch *batch) {
    *batch = (struct batch){.tokens = UNKNOWN, .padding = UNKNOWN};
    PyObject *array = self->input_name && PyDict_Check(feed)
                          ? Py_XNewRef(PyDict_GetItemWithError(feed, self->input_name)) : NULL;
    bool is_mask = IS_SET(self->masked_name);
    PyObject *masked = array && is_mask ? Py_XNewRef(PyDict_GetItemWithError(feed, self->masked_name)) : NULL;
    PyObject *key = array && (masked || !is_mask) ? read_input(array, masked, batch) : NULL;
    PyObject *table = key && self->by_shape && PyDict_Check(self->by_shape) ? self->by_shape : NULL;
    PyObject *found = table ? Py_XNewRef(PyDict_GetItemWithError(table, key)) : NULL;
    if (found && PyTuple_Check(found) && PyTuple_GET_SIZE(found) == KNOWN_FIELDS) {
        PyObject **row = &PyTuple_GET_ITEM(found, 0);
        double more = is_mask ? batch->tokens - PyFloat_AsDouble(row[KNOWN_TOKENS]) : 0;
        batch->flops = PyFloat_AsDouble(row[KNOWN_FLOPS]), batch->bytes = PyFloat_AsDouble(row[KNOWN_BYTES]);
        if (more) batch->flops += more * PyFloat_AsDouble(row[TOKENS_FLOPS]);
        if (more) batch->bytes += more * PyFloat_AsDouble(row[TOKENS_BYTES]);
        if (!PyErr_Occurred() && !isnan(batch->flops) && IS_COUNTER(row[KNOWN_COUNTER]) &&
            to_optional(row[KNOWN_ROWS], &batch->rows) == 0 && to_optional(row[KNOWN_OUTPUT], &batch->written) == 0)
            batch->counter = (StepCounter *)Py_NewRef(row[KNOWN_COUNTER]);
    }
    Py_XDECREF(found);
    Py_XDECREF(key);
    Py_XDECREF(masked);
    Py_XDECREF(array);
    return batch->counter;
}

/* The arguments of `count_known_runs`, which the method that it makes keeps as a tuple. */
enum { ORIGINAL, GENERAL, BY_OWNER, FEED_AT, FEED_OF };

/* A new reference to what is known of this call's `self`, if the call's batch is among it. */
HOT static KnownBatches *find_run(PyObject **given, PyObject *const *args, Py_ssize_t count, struct batch *batch) {
    size_t feed_at = 1 + PyLong_AsSize_t(given[FEED_AT]);
    PyObject *id = feed_at < (size_t)count ? PyLong_FromVoidPtr(args[0]) : NULL;
    PyObject *known = id ? Py_XNewRef(PyDict_GetItemWithError(given[BY_OWNER], id)) : NULL, *feed = NULL;
    if (known && Py_TYPE(known)->tp_base == &KnownBatchesType)
        feed = given[FEED_OF] == Py_None ? Py_NewRef(args[feed_at]) : PyObject_CallOneArg(given[FEED_OF], args[feed_at]);
    if (!feed || !find_batch((KnownBatches *)known, feed, batch)) Py_CLEAR(known);
    Py_XDECREF(feed);
    Py_XDECREF(id);
    return (KnownBatches *)known;
}

HOT static PyObject *run_in_step(KnownBatches *known, Step *step, const struct batch *batch,
                                 PyObject *original, PyObject *const *args, Py_ssize_t count) {
    if (IS_COSTS(known->costs))
        add_pass(&step->cost, batch->flops, batch->bytes, ((StepCosts *)known->costs)->of.peaks);
    PyObject *result = PyObject_Vectorcall(original, args, count, NULL);
    prefetch_for_end(step), __builtin_prefetch(&known->until_chore_ns);
    if (result) {
        step->counts.sequences = batch->rows, step->counts.padding_tokens = batch->padding;
        step->counts.context_tokens = step->counts.input_tokens = batch->tokens;
        step->counts.output_tokens = batch->written;
    }
    result = end_with(step, result);
    if (step->wall_ns > 0) known->until_chore_ns -= step->wall_ns;
    if (result && known->until_chore_ns < 0) {
        PyObject *done = PyObject_CallMethod((PyObject *)known, "do_chore", NULL);
        if (!done && step_aside() < 0) Py_CLEAR(result);
        Py_XDECREF(done);
    }
    return result;
}

HOT static PyObject *run_known(PyObject *kept, PyObject *const *args, Py_ssize_t count) {
    int64_t since_ns = now();
    PyObject **given = &PyTuple_GET_ITEM(kept, 0), *result = NULL;
    struct batch batch = {0};
    Step *step = NULL;
    KnownBatches *known = find_run(given, args, count, &batch);
    if (!known && PyErr_Occurred()) {
        if (!PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
        PyErr_Clear(); /* a mask that is not contiguous, or an input that the library will refuse */
    }
    if (!known || begin_plain(batch.counter, Py_None, since_ns, &step) == 0)
        result = step ? run_in_step(known, step, &batch, given[ORIGINAL], args, count)
                      : PyObject_Vectorcall(given[GENERAL], args, count, NULL);
    if (known) Py_DECREF(batch.counter);
    Py_XDECREF(step);
    Py_XDECREF(known);
    return result;
}

static PyObject *module_count_known_runs(PyObject *UNUSED(module), PyObject *args) {
    static PyMethodDef definition = METHOD("run", run_known, METH_FASTCALL);
    PyObject *any;
    if (!PyArg_ParseTuple(args, "OOO!O!O", &any, &any, &PyDict_Type, &any, &PyLong_Type, &any, &any) ||
        (PyLong_AsSize_t(PyTuple_GET_ITEM(args, FEED_AT)) == (size_t)-1))
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "no argument is at that place");
    PyObject *function = PyCFunction_New(&definition, args);
    PyObject *method = function ? PyInstanceMethod_New(function) : NULL;
    Py_XDECREF(function);
    return method;
}
