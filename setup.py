from setuptools import Extension, setup

# Optional: without a C compiler, only the onnxruntime plugin is missing.
setup(ext_modules=[Extension("anygpu.plugin._shim", ["provider/anygpu/plugin/shim.c"], optional=True)])
