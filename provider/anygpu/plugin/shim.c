/* The symbols that onnxruntime looks up in a provider's library. All the rest is Python: see abi.py. */
#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

/* The first slots of OrtApiBase and OrtApi, which every version has. */
typedef struct { void *(*CreateStatus)(int code, const char *message); } Api;
typedef struct { const Api *(*GetApi)(uint32_t version); } ApiBase;
enum { ORT_FAIL = 1, CPU = 0 };

/* Python sets this before it gives out the library's path. */
EXPORT void *(*anygpu_create_factories)(const ApiBase *base, void **factories, size_t *count);

/* Stands in for callbacks that onnxruntime may make after the interpreter has gone. */
EXPORT void *anygpu_do_nothing(void) { return NULL; }

/* onnxruntime asks this before every copy, too often for a call into Python. Python sets the three variables. */
EXPORT uint32_t (*anygpu_vendor_of)(const void *device);
EXPORT int (*anygpu_type_of)(const void *device);
EXPORT uint32_t anygpu_vendor_id;

EXPORT _Bool anygpu_can_copy(const void *transfer, const void *source, const void *target) {
    _Bool from_us = anygpu_vendor_of(source) == anygpu_vendor_id, to_us = anygpu_vendor_of(target) == anygpu_vendor_id;
    return from_us ? to_us || anygpu_type_of(target) == CPU : to_us && anygpu_type_of(source) == CPU;
}

EXPORT void *CreateEpFactories(const char *name, const ApiBase *base, const void *logger, void **factories, size_t most,
                               size_t *count) {
    *count = 0;
    if (!anygpu_create_factories)
        return base->GetApi(1)->CreateStatus(
            ORT_FAIL, "anygpu: this provider is written in Python, so its library works only in a Python process "
                      "that has called anygpu.register() or anygpu.get_library_path()");
    return most ? anygpu_create_factories(base, factories, count) : NULL;
}

EXPORT void *ReleaseEpFactory(void *factory) { return NULL; }

#ifdef _WIN32
/* A DLL needs an entry point, and there is no C runtime here to supply one. */
int anygpu_entry(void) { return 1; }
#endif
