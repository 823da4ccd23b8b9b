/* Sends a loaded program's calls of llama.cpp to our hooks, by rewriting its tables of imports.
 *
 * We export none of llama.cpp's names, so a process without it, or with a second ggml inside some
 * other library, behaves as it would without us. It also works after llama.cpp has been loaded.
 */

#if defined(__x86_64__)
enum { CALL_SLOT = R_X86_64_JUMP_SLOT, DATA_SLOT = R_X86_64_GLOB_DAT };
#else
enum { CALL_SLOT = R_AARCH64_JUMP_SLOT, DATA_SLOT = R_AARCH64_GLOB_DAT };
#endif

static const struct hook { const char *name; void **real, *ours; } HOOKS[] = {
#define HOOK_ROW(result, name, ...) {#name, (void **)&real.name, (void *)on_##name},
    HOOKED(HOOK_ROW){0}};

/* If so, a call that is not yet bound would find what we found. Otherwise it may be another ggml's. */
static bool is_in_global_scope;

struct object {
    const struct dl_phdr_info *info;
    const Elf64_Sym *symbols;
    const char *names;
    uintptr_t end, read_only, read_only_end;
};

static const struct hook *hook_named(const char *name) {
    if (strncmp(name, "llama_", 6) && strncmp(name, "ggml_", 5)) return NULL;
    const struct hook *hook = HOOKS;
    while (hook->name && strcmp(hook->name, name)) hook++;
    return hook->name ? hook : NULL;
}

static void redirect_slot(const struct object *object, const Elf64_Rela *entry) {
    if (ELF64_R_TYPE(entry->r_info) != CALL_SLOT && ELF64_R_TYPE(entry->r_info) != DATA_SLOT) return;
    const Elf64_Sym *symbol = &object->symbols[ELF64_R_SYM(entry->r_info)];
    const struct hook *hook = hook_named(object->names + symbol->st_name);
    if (!hook) return;
    uintptr_t base = object->info->dlpi_addr, *slot = (uintptr_t *)(base + entry->r_offset);
    uintptr_t own = symbol->st_shndx == SHN_UNDEF ? 0 : base + symbol->st_value;
    /* A CPU back end that is loaded as a plug-in is in nobody's scope. */
    if (!*hook->real && strstr(object->info->dlpi_name, "libggml-cpu")) *hook->real = (void *)own;
    /* A program at a fixed address gives out its own stub as a function's, and that jumps through this slot. */
    if (!own && symbol->st_value && *hook->real == (void *)(base + symbol->st_value))
        *hook->real = dlsym(RTLD_NEXT, hook->name);
    bool is_unbound = is_in_global_scope && *slot != own && *slot >= base && *slot < object->end;
    if (!*hook->real || (*slot != (uintptr_t)*hook->real && !is_unbound)) return;

    uintptr_t page_bytes = sysconf(_SC_PAGESIZE), page = (uintptr_t)slot & -page_bytes;
    bool is_locked = page >= (object->read_only & -page_bytes) && page < (object->read_only_end & -page_bytes);
    if (is_locked && mprotect((void *)page, page_bytes, PROT_READ | PROT_WRITE)) return;
    __atomic_store_n(slot, (uintptr_t)hook->ours, __ATOMIC_RELEASE);
    if (is_locked) mprotect((void *)page, page_bytes, PROT_READ);
}

static int redirect_object(struct dl_phdr_info *info, size_t size, void *unused) {
    (void)size, (void)unused;
    const char *file = strrchr(info->dlpi_name, '/');
    bool is_program = !*info->dlpi_name || info->dlpi_phdr == (void *)getauxval(AT_PHDR);
    if (!is_program && !(file && (strstr(file, "llama") || strstr(file, "ggml") || strstr(file, "mtmd"))))
        return 0;
    struct object object = {.info = info};
    uintptr_t base = info->dlpi_addr, values[DT_JMPREL + 1] = {0};
    for (const Elf64_Phdr *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++) {
        uintptr_t start = base + part->p_vaddr, end = start + part->p_memsz;
        if (part->p_type == PT_LOAD && end > object.end) object.end = end;
        if (part->p_type == PT_GNU_RELRO) object.read_only = start, object.read_only_end = end;
        if (part->p_type != PT_DYNAMIC) continue;
        for (const Elf64_Dyn *entry = (const Elf64_Dyn *)start; entry->d_tag; entry++)
            if (entry->d_tag > 0 && entry->d_tag <= DT_JMPREL) values[entry->d_tag] = entry->d_un.d_ptr;
    }
    /* glibc makes these addresses absolute, and musl does not. */
#define ADDRESS(tag) ((const void *)(values[tag] + (values[tag] < base ? base : 0)))
    object.symbols = ADDRESS(DT_SYMTAB), object.names = ADDRESS(DT_STRTAB);
    const Elf64_Rela *calls = ADDRESS(DT_JMPREL), *others = ADDRESS(DT_RELA);
    for (size_t at = 0; at < values[DT_PLTRELSZ] / sizeof *calls; at++) redirect_slot(&object, calls + at);
    for (size_t at = 0; at < values[DT_RELASZ] / sizeof *others; at++) redirect_slot(&object, others + at);
    return 0;
}

/* Call it again for back ends that have been loaded since. */
static void redirect_calls(void) { dl_iterate_phdr(redirect_object, NULL); }
