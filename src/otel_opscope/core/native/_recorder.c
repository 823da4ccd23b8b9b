/* The recorder: reads the clock, keeps the nesting, and counts steps and calls.
 *
 * reference/ is the same recorder in Python and documents each name. Policy (labels, caps, peaks,
 * sampling) stays in Python and is reached through the hooks given to `connect`.
 * The GIL is the only lock: no sum is left half-updated across a call into Python.
 * The headers below are parts of this one file.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <frameobject.h>
#include <stddef.h>
#include <structmember.h>
#include <time.h>
#if PY_MINOR_VERSION == 11
#include <internal/pycore_frame.h>
#endif

#include "counters.h"

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))function, flags, NULL}
#define MEMBER_AT(type, name, field, code, flags) {name, code, offsetof(type, field), flags, NULL}
#define MEMBER(type, name, code, flags) MEMBER_AT(type, #name, name, code, flags)
#define OPTIONAL(type, name, field) \
    {name, get_optional, set_optional, NULL, (void *)offsetof(type, field)}
#define TYPE(type, flags)                                                                 \
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "otel_opscope.core.native._recorder." #type, \
    .tp_basicsize = sizeof(type), .tp_flags = Py_TPFLAGS_DEFAULT | (flags)
#define UNUSED Py_UNUSED
/* A plain step finds our code cold, and waits for each page of it. This puts its functions together. */
#define HOT __attribute__((hot))

/* One structure, since a step finds it cold and each cache line is a wait. */
static struct {
    PyObject *fake_clock, *current_lane, *current_step, *current_request, *current_loop, *trace_variable;
    int enabled;
    unsigned long long user_calls, steps;
    long long upkeep_ns, upkeep_taken_ns, collected_ns;
    uint64_t stepping_thread;
    PyObject *no_step_scope, *no_step_table, *resolve, *drop, *fault, *end_watched;
} state = {.enabled = 1};

HOT static int64_t now(void) {
    if (state.fake_clock) {
        PyObject *value = PyObject_CallNoArgs(state.fake_clock);
        int64_t ns = value ? PyLong_AsLongLong(value) : -1;
        Py_XDECREF(value);
        if (ns == -1 && PyErr_Occurred()) PyErr_WriteUnraisable(state.fake_clock);
        return ns;
    }
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

/* All the time since the host's clock read `since_ns` was upkeep. */
static inline void count_upkeep(int64_t since_ns) {
    int64_t total_ns = now() - since_ns;
    if (total_ns > state.upkeep_ns) state.upkeep_ns = total_ns;
}

/* Hands our own failure to the guard. Returns -1 for KeyboardInterrupt and the like. */
static int step_aside(void) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback) PyException_SetTraceback(value, traceback);
    PyObject *result = PyObject_CallOneArg(state.fault, value);
    bool is_hosts = !result && PyErr_ExceptionMatches(type); /* the guard gave it back */
    if (!result && !is_hosts) PyErr_Clear();
    Py_XDECREF(result);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
    return -is_hosts;
}

/* Freed objects of one type, kept for the next: the allocator is a tenth of a timer's overhead. */
struct spares { int count; void *objects[512]; };

static inline void *new_object(PyTypeObject *type, struct spares *spares) {
    return spares->count ? PyObject_Init(spares->objects[--spares->count], type) : _PyObject_New(type);
}

static inline void free_object(void *object, struct spares *spares) {
#ifndef __SANITIZE_ADDRESS__
    if (spares->count < (int)Py_ARRAY_LENGTH(spares->objects)) {
        spares->objects[spares->count++] = object;
        return;
    }
#endif
    (void)spares, PyObject_Free(object);
}

static PyObject *from_optional(int64_t value) {
    return value == UNKNOWN ? Py_NewRef(Py_None) : PyLong_FromLongLong(value);
}

static int to_optional(PyObject *value, int64_t *into) {
    int64_t number = !value || value == Py_None ? UNKNOWN : PyLong_AsLongLong(value);
    if (number == -1 && PyErr_Occurred()) return -1;
    *into = number;
    return 0;
}

static PyObject *get_optional(PyObject *self, void *offset) {
    return from_optional(*(int64_t *)((char *)self + (size_t)offset));
}

static int set_optional(PyObject *self, PyObject *value, void *offset) {
    return to_optional(value, (int64_t *)((char *)self + (size_t)offset));
}

#include "host.h"
#include "series.h"
#include "lanes.h"
#include "steps.h"
#include "step_costs.h"
#include "timers.h"
#include "probes.h"
#include "plain_calls.h"
#include "known_batches.h"
#include "shortcuts.h"

static PyObject *module_connect(PyObject *UNUSED(module), PyObject *args) {
    PyObject *bounds, *given[5];
    PyObject **kept[] = {&state.no_step_scope, &state.no_step_table, &state.resolve, &state.drop,
                         &state.fault};
    if (!PyArg_ParseTuple(args, "O!OO!OOO", &PyTuple_Type, &bounds, &given[0], &PyDict_Type,
                          &given[1], &given[2], &given[3], &given[4])) return NULL;
    for (int bucket = 0; bucket < BUCKETS; bucket++) {
        PyObject *bound = PyTuple_GetItem(bounds, bucket);
        if (!bound || (bounds_ns[bucket] = PyLong_AsLongLong(bound)) == -1) return NULL;
    }
    index_buckets();
    for (int which = 0; which < 5; which++) Py_XSETREF(*kept[which], Py_NewRef(given[which]));
    Py_RETURN_NONE;
}

HOT static PyObject *module_now(PyObject *UNUSED(module), PyObject *UNUSED(ignored)) {
    return PyLong_FromLongLong(now());
}

static PyObject *module_set_clock(PyObject *UNUSED(module), PyObject *clock) {
    Py_XSETREF(state.fake_clock, clock == Py_None ? NULL : Py_NewRef(clock));
    Py_RETURN_NONE;
}

static PyObject *module_set_trace_variable(PyObject *UNUSED(module), PyObject *variable) {
    Py_XSETREF(state.trace_variable, PyContextVar_CheckExact(variable) ? Py_NewRef(variable) : NULL);
    Py_RETURN_NONE;
}

static PyObject *module_set_enabled(PyObject *UNUSED(module), PyObject *value) {
    state.enabled = value == Py_True;
    Py_RETURN_NONE;
}

HOT static PyObject *module_host_now(PyObject *UNUSED(module), PyObject *UNUSED(ignored)) {
    return PyLong_FromLongLong(now() - state.upkeep_ns);
}

HOT static PyObject *module_add_upkeep(PyObject *UNUSED(module), PyObject *value) {
    long long since_ns = PyLong_AsLongLong(value);
    if (since_ns == -1 && PyErr_Occurred()) return NULL;
    count_upkeep(since_ns);
    Py_RETURN_NONE;
}

static PyObject *module_spare_upkeep(PyObject *UNUSED(module), PyObject *value) {
    long long ns = PyLong_AsLongLong(value);
    if (ns == -1 && PyErr_Occurred()) return NULL;
    state.upkeep_ns += ns, state.upkeep_taken_ns += ns;
    Py_RETURN_NONE;
}

static PyObject *module_take_overheads(PyObject *UNUSED(module), PyObject *UNUSED(ignored)) {
    unsigned long long calls = state.user_calls, steps = state.steps;
    long long upkeep_ns = state.upkeep_ns - state.upkeep_taken_ns;
    state.user_calls = state.steps = 0, state.upkeep_taken_ns = state.upkeep_ns;
    return Py_BuildValue("KLK", calls, upkeep_ns, steps);
}

static PyObject *module_renew_lock(PyObject *UNUSED(module), PyObject *UNUSED(ignored)) {
    Py_RETURN_NONE;
}

static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT, .m_name = "otel_opscope.core.native._recorder", .m_size = -1,
    .m_methods = (PyMethodDef[]){
        METHOD("connect", module_connect, METH_VARARGS), METHOD("now", module_now, METH_NOARGS),
        METHOD("set_clock", module_set_clock, METH_O),
        METHOD("set_enabled", module_set_enabled, METH_O),
        METHOD("set_trace_variable", module_set_trace_variable, METH_O),
        METHOD("host_now", module_host_now, METH_NOARGS),
        METHOD("add_upkeep", module_add_upkeep, METH_O),
        METHOD("spare_upkeep", module_spare_upkeep, METH_O),
        METHOD("take_overheads", module_take_overheads, METH_NOARGS),
        METHOD("renew_lock", module_renew_lock, METH_NOARGS),
        METHOD("watch_threads", module_watch_threads, METH_O),
        METHOD("on_collection", module_on_collection, METH_FASTCALL),
        METHOD("has_real_clock", module_has_real_clock, METH_NOARGS),
        METHOD("collected_ns", module_collected_ns, METH_NOARGS),
        METHOD("freeze", module_freeze, METH_VARARGS),
        METHOD("innermost", module_innermost, METH_O),
        METHOD("swap_finished", module_swap_finished, METH_O),
        METHOD("open_step", module_open_step, METH_NOARGS),
        METHOD("fingerprint", module_fingerprint, METH_VARARGS),
        METHOD("swap_probes", module_swap_probes, METH_VARARGS),
        METHOD("relay_calls", module_relay_calls, METH_VARARGS),
        METHOD("count_known_runs", module_count_known_runs, METH_VARARGS),
        METHOD("self_in", module_self_in, METH_O),
        METHOD("calling_self", module_calling_self, METH_NOARGS), {0}}};

static int add_variable(PyObject *module, const char *name, PyObject **variable) {
    *variable = PyContextVar_New(name, Py_None);
    return *variable ? PyModule_AddObjectRef(module, name, *variable) : -1;
}

PyMODINIT_FUNC PyInit__recorder(void) {
    PyTypeObject *types[] = {&SeriesType, &StepBufferType, &LaneType, &ActivityType,
                             &RequestClockType, &ScopeType, &StepCounterType, &StepType,
                             &TimerType, &CallType, &ProbeType, &MethodProbeType, &ByShapesType,
                             &StepCostsType, &StepLoopType, &PlainCallerType, &KnownBatchesType,
                             &BoundType, &BinderType, &RememberingType};
    PyObject *module = PyModule_Create(&module_definition);
    for (size_t which = 0; module && which < Py_ARRAY_LENGTH(types); which++)
        if (PyModule_AddType(module, types[which]) < 0) Py_CLEAR(module);
    if (module && (!(state.current_lane = PyContextVar_New("opscope_lane", NULL)) ||
                   !(state.end_watched = PyUnicode_InternFromString("end_watched")) ||
                   add_variable(module, "current_step", &state.current_step) < 0 ||
                   add_variable(module, "current_request", &state.current_request) < 0 ||
                   add_variable(module, "current_loop", &state.current_loop) < 0 ||
                   PyModule_AddStringConstant(module, "NAME", "native") < 0 || add_shortcuts() < 0))
        Py_CLEAR(module);
    return module;
}
