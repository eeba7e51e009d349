/* The symbols that onnxruntime looks up in a provider's library. All the rest is Python: see abi.py. */
#include <stddef.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

/* Python sets this before it gives out the library's path. */
EXPORT void *(*anygpu_create_factories)(const void *api, void **factories, size_t *count);

/* Stands in for callbacks that onnxruntime may make after the interpreter has gone. */
EXPORT void *anygpu_do_nothing(void) { return NULL; }

EXPORT void *CreateEpFactories(const char *name, const void *api, const void *logger, void **factories, size_t most,
                               size_t *count) {
    *count = 0;
    return anygpu_create_factories && most ? anygpu_create_factories(api, factories, count) : NULL;
}

EXPORT void *ReleaseEpFactory(void *factory) { return NULL; }

/* Nothing imports this library, but on Windows setuptools asks the linker for this name. */
EXPORT void *PyInit__shim(void) { return NULL; }
