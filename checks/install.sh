#!/bin/sh
# Installs packages into a virtual environment, which is made if it is missing.
# Usage: checks/install.sh PYTHON FOLDER ARGUMENTS-OF-PIP-INSTALL...
set -eu
python=$1 folder=$2
shift 2
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or later is needed: make PYTHON=...")'
[ -x "$folder/bin/pip" ] || "$python" -m venv "$folder"
pip_install() { "$folder/bin/pip" install --quiet --disable-pip-version-check "$@"; }

# uv is several times faster, but has no build for some platforms and does not read pip's settings.
{ pip_install uv && "$folder/bin/uv" pip install --quiet --compile-bytecode --python "$folder" "$@"; } || {
  echo "uv could not install these, so pip is trying." >&2
  pip_install "$@"
}
