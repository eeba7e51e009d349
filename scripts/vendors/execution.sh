# What the scripts that run kernels on other vendors' drivers share. They source it from the repository's root.
source scripts/setup.sh

python -P -c 'import anygpu, pytest' 2>/dev/null || install_project test
VENDORS=$(realpath -m "${ANYGPU_VENDORS_DIR:-.venv/vendors}")
mkdir -p "$VENDORS/no-drivers"
unset ANYGPU_DEVICE

# conda_environment FOLDER ARGUMENT...: install from conda-forge into a folder of $VENDORS, unless that is done.
conda_environment() {
    local prefix=$VENDORS/$1
    shift
    [[ ! -e $prefix/.complete ]] || return 0
    if ! command -v micromamba >/dev/null; then
        say "This needs micromamba on the PATH, to install from conda-forge: $*"
        return 1
    fi
    say "Installing from conda-forge: $*"
    rm -rf "$prefix"
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
    touch "$prefix/.complete"
}

# examine DRIVER PYTHON...: `anygpu doctor` must find a driver of this name, and pass every check.
examine() {
    local driver=$1 report
    shift
    say "anygpu doctor, on $driver"
    report=$("$@" -m anygpu.cli doctor --seconds 1500) || true
    echo "$report"
    grep -q "^Driver: .*$driver" <<<"$report" && grep -q "^Every check passed" <<<"$report"
}

# test_kernels API ARGUMENT...: run the tests that depend most on a driver's compiler, or else those that are given.
test_kernels() {
    local api=$1
    shift
    (($# > 0)) || set -- tests/shaders/test_{maths,gpu_extensions}.py tests/provider/device/test_device_memory.py
    say "Testing"
    ANYGPU_TEST_DEVICES=$api python -m pytest --quiet "$@"
}
