# What the scripts share. They source it from the repository's root.

say() { printf '\n== %s\n' "$*"; }

# Install Debian's packages, or say what to install and return false.
install_packages() {
    local purpose=$1 as_root=()
    shift
    if ! command -v apt-get >/dev/null; then
        say "For $purpose, install your system's equivalents of these Debian packages: $*"
        return 1
    fi
    say "Installing with apt-get, for $purpose: $*"
    ((EUID == 0)) || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq &&
        "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# Install the project into .venv, with these extras if any, and put .venv on the PATH.
install_project() {
    if [[ ! -x .venv/bin/pip ]]; then
        say "Making a virtual environment in .venv"
        "${PYTHON:-python3}" -m venv .venv
    fi
    export PATH="$PWD/.venv/bin:$PATH"
    say "Installing anygpu into .venv"
    pip install --quiet --disable-pip-version-check --editable ".${1:+[$1]}"
    python -m compileall -q graph kernels models provider shaders # An editable install leaves this out.
}

# Install what builds wheels, with Zig's C compiler, into an environment of its own.
WHEEL_TOOLS=$PWD/.venv/wheel-tools
install_wheel_tools() {
    [[ -x $WHEEL_TOOLS/bin/pip ]] || "${PYTHON:-python3}" -m venv "$WHEEL_TOOLS"
    "$WHEEL_TOOLS/bin/pip" install --quiet --disable-pip-version-check build "setuptools>=77" ziglang
}

# Whether there is a device of this API, or with no argument, of any.
has_device() {
    python -P -c 'import sys, anygpu; sys.exit(not anygpu.devices(*sys.argv[1:]))' "$@"
}

VULKAN_DRIVER=(libvulkan1 mesa-vulkan-drivers)
OPENCL_DRIVER=(ocl-icd-libopencl1 pocl-opencl-icd)
