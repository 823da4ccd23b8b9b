#!/usr/bin/env bash
# Runs the tests of the C on a copy of the package whose C is built with AddressSanitizer and UBSan.
# Usage: checks/sanitize.sh PYTHON [PYTEST ARGUMENTS]. Needs gcc on Linux.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
shift

copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -r src/otel_opscope "$copy"
find "$copy" -name '*.so' -delete
for module in "$copy"/otel_opscope/{core/native/_recorder,ops/peak_kernel/_kernel,engines/llama_cpp/native/_hooks}; do
  gcc -shared -fPIC -g -O1 -fvisibility=hidden -Wall -Wextra -Werror -fno-omit-frame-pointer \
    -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all \
    -I "$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
    "$module.c" -o "$module.so"
done

# Python's own allocator would hide its objects from the sanitizer. Leaks are left to the tests of
# reference counts, because the interpreter itself does not free everything at exit.
cxx=$(gcc -print-file-name=libstdc++.so)
run() {
  env -u OPSCOPE_RECORDER PYTHONPATH="$copy" PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
    LD_PRELOAD="$(gcc -print-file-name=libasan.so) $cxx" \
    "$python" "$@"
}
run -c 'from otel_opscope.core.native import recorder; print(recorder.__file__)' | grep -qF "$copy"
# Without --capture=sys, a sanitizer's report would be lost with the process.
run -m pytest --capture=sys -q tests/core tests/ops/test_peak_kernel.py "$@"
server=$(command -v llama-server) || exit 0
cxx=$(ldd "$server" | awk '/libstdc/ { print $3 }') # which may be newer than gcc's
# A server that a sanitizer stops gives no answer, which fails its test.
run -m pytest -q tests/llama/test_{server,harmless}.py \
  -k "equal_usage or experts or sample or understand or hangs"
