#!/usr/bin/env bash
# The core's own tests: under sanitizers, and emulated for the CPUs that this one is not.
# Needs CMake, Ninja and Debian's libsimde-dev, qemu-user and g++-aarch64-linux-gnu.
#
#     run_native.sh [address] [thread] [simde] [arm]
set -euo pipefail
cd "$(dirname "$0")/../.."
root=${NYBBLE_BUILD_DIR:-build}

# build NAME COMPILER_FLAGS [CMAKE_OPTION...]
build() {
    echo "== $1"
    cmake -S . -B "$root/$1" -G Ninja --log-level=WARNING -DNYBBLE_TESTS=ON \
        -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="$2" "${@:3}" >/dev/null
    cmake --build "$root/$1" --parallel "$(nproc)" -- --quiet
}

quick="-O1 -DNYBBLE_QUICK_BUILD"

address() {
    build address "$quick -fsanitize=address,undefined -fno-sanitize-recover=all" \
        -DNYBBLE_ISAS="portable;avx2;neon"
    "$root/address/tests/core/core_tests"
}

# GCC 12's ThreadSanitizer cannot cope with the address randomization of newer kernels.
thread() {
    build thread "$quick -fsanitize=thread" -DNYBBLE_ISAS=portable
    TSAN_OPTIONS=halt_on_error=1 setarch "$(uname -m)" -R "$root/thread/tests/core/core_tests"
}

simde() {
    [[ $(uname -m) == x86_64 ]] || return 0
    build simde "$quick" -DNYBBLE_EMULATE_X86=ON -DNYBBLE_ISAS="portable;avxvnni;avx512"
    "$root/simde/tests/core/core_tests" avxvnni avx512
}

arm() {
    build arm "$quick" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
    qemu-aarch64 -cpu max "$root/arm/tests/core/core_tests" i8mm
    qemu-aarch64 -cpu neoverse-n1 "$root/arm/tests/core/core_tests" neon
}

(($#)) || set -- address thread simde arm
for check in "$@"; do
    "$check"
done
