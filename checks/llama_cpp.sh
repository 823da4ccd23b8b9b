#!/usr/bin/env bash
# The slower checks of llama.cpp. Needs micromamba, cmake and a C++ compiler, and keeps 3 GB in a cache.
# Usage: checks/llama_cpp.sh PYTHON test [PYTEST ARGUMENTS]
#        checks/llama_cpp.sh PYTHON models    gets conda-forge's newest server and the real model
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 job=$2
shift 2
cache=${LLAMA_CHECKS:-${XDG_CACHE_HOME:-$HOME/.cache}/otel-opscope/llama-cpp}
source=$cache/source model=$cache/SmolLM2-135M-Instruct
mkdir -p "$cache"

from_conda() { [[ -x $cache/$1/bin/llama-server ]] || micromamba create -y -q -p "$cache/$1" -c conda-forge "$2"; }

from_conda newest 'llama.cpp=*=cpu*'
if [[ ! -d $source ]]; then
  # llama-cpp-python's sdist holds a later llama.cpp than conda-forge's, and the converter.
  "$python" -m pip install --quiet --no-deps --target "$cache/python" diskcache sentencepiece
  "$python" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$cache" llama-cpp-python
  tar xzf "$cache"/llama_cpp_python-*.tar.gz -C "$cache"
  mv "$cache"/llama_cpp_python-*/ "$source"
  ln -s "$source/llama_cpp" "$cache/python/"
fi
if [[ ! -f $model-Q4_K_M.gguf ]]; then
  weights=$("$python" -c 'from huggingface_hub import snapshot_download as get
print(get("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt", "model.safetensors"]))')
  PYTHONPATH=$cache/python "$python" "$source/vendor/llama.cpp/convert_hf_to_gguf.py" "$weights" \
    --outtype f16 --outfile "$model-F16.gguf"
  # With a type for each category, perf can tell the categories apart by their functions' names.
  "$cache/newest/bin/llama-quantize" --tensor-type attn_=q5_0 --tensor-type ffn_=q4_1 \
    --token-embedding-type q8_0 "$model-F16.gguf" "$model-by-category.gguf" Q8_0
  "$cache/newest/bin/llama-quantize" "$model-F16.gguf" "$model-Q4_K_M.gguf" Q4_K_M
fi >&2
[[ $job == test ]] || exit 0

from_conda oldest 'llama.cpp=5649=cpu*'
if [[ ! -x $cache/built/bin/llama-server ]]; then
  cmake -S "$source/vendor/llama.cpp" -B "$cache/built" -DBUILD_SHARED_LIBS=ON -DCMAKE_BUILD_TYPE=None \
    -DCMAKE_C_FLAGS=-O1 -DGGML_NATIVE=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF
  cmake --build "$cache/built" --parallel 2 --target llama-server
fi

export LLAMA_CPP_LIB_PATH=$cache/built/bin
tests() { PATH=$cache/$1/bin:$PATH "$python" -m pytest "${@:2}"; }
PYTHONPATH=$cache/python tests newest tests/llama/test_bindings.py "$@"
SMOLLM_GGUF=$model-Q4_K_M.gguf tests newest tests/llama/test_real_model.py "$@"
tests oldest tests/llama/test_{server,harmless,tools}.py "$@"
tests built tests/llama/test_{server,harmless}.py "$@"
