#!/bin/sh
# Exports the demo's digit classifier to WebAssembly, and serves a page that uses it.
#     sh examples/web/run.sh [PORT]
set -eu
here=$(dirname "$0")
model=$(python -c 'from lanewise.demo import MODEL; print(MODEL)')
python -m lanewise export "$model" --target wasm32 --name digits --dim batch=1 -o "$here/build"
exec python -u -m http.server --bind 127.0.0.1 --directory "$here" "${1:-8000}"
