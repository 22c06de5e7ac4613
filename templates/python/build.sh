#!/bin/sh
# Builds app.py into my-project.wasm.
set -eu
cd "$(dirname "$0")"

pinned=componentize-py==0.25.1

if command -v componentize-py >/dev/null; then
  tool=componentize-py
else
  tool=.venv/bin/componentize-py
  if [ ! -x "$tool" ]; then
    echo "Installing $pinned in .venv" >&2
    if ! { python3 -m venv .venv && .venv/bin/pip install -q --disable-pip-version-check "$pinned"; }; then
      echo "error: cannot install $pinned in $PWD/.venv" >&2
      echo " hint: this needs python3 with venv and pip, and a package index within reach;" >&2
      echo "       or install $pinned in another way, and put it on the PATH" >&2
      exit 1
    fi
  fi
  # componentize-py looks there for the packages that app.py imports.
  export VIRTUAL_ENV="$PWD/.venv"
fi

# Its own backtrace would bury an error in app.py.
RUST_BACKTRACE=0 "$tool" --quiet --wit-path sdk/wit --world my-kind \
  componentize --python-path . --python-path sdk --output my-project.wasm recipec.guest
echo "Built $PWD/my-project.wasm" >&2
