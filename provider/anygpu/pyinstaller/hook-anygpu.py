"""What PyInstaller cannot see: public names, back ends and operators are all imported by name."""

from PyInstaller.utils.hooks import collect_data_files, collect_submodules, copy_metadata

from anygpu.plugin import LIBRARY

PACKAGES = ("anygpu", "anygpu_graph", "anygpu_kernels", "anygpu_shaders")
# A program that wants one of these imports it in plain sight.
OPTIONAL = ("anygpu.cli", "anygpu.models", "anygpu.plugin.startup", "anygpu.pyinstaller", "anygpu.pytest_plugin")

hiddenimports = ["_cffi_backend", "vulkan"]
for package in PACKAGES:
    hiddenimports += collect_submodules(package, lambda name: not name.startswith(OPTIONAL))

# It would bring torch with it. A program that downloads models by name imports it itself.
excludedimports = ["huggingface_hub"]

binaries = [(str(LIBRARY), "anygpu/plugin")]
datas = copy_metadata("anygpu") + collect_data_files("anygpu")

# The cache's key is a digest of our source files, and the Vulkan binding's declarations are loaded from theirs.
module_collection_mode = dict.fromkeys((*PACKAGES, "vulkan"), "pyz+py")
