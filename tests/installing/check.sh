#!/usr/bin/env bash
# Installs the project as users do, each time into an empty environment, and runs it elsewhere.
#
#   tests/installing/check.sh [wheel] [sdist] [git] [cuda12] [cuda13]
#
# The first three have NumPy alone; git installs the last commit. The last two add that extra to
# the wheel, and compile its kernels with nothing from a system toolkit.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH
python3 -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist "$root" >/dev/null
wheel=$(echo "$work"/dist/*-py3-none-any.whl)

for way in "${@:?name a way to install}"; do
  case $way in
    wheel) source=$wheel ;;
    sdist) source=$(echo "$work"/dist/*.tar.gz) ;;
    git) source=git+file://$root ;;
    cuda12 | cuda13) source="$wheel[$way]" ;;
    *) echo "unknown way to install: $way" >&2 && exit 2 ;;
  esac
  python3 -m venv "$way"
  "$way/bin/pip" install --quiet "$source"
  package=$(echo "$way"/lib/python*/site-packages/roikernels)
  test -f "$package/py.typed"
  diff -r "$root/kernels_cu" "$package/kernels_cu"
  "$way/bin/python" -m roikernels | tee report.txt
  grep -q '^numpy: usable' report.txt
  grep -q '^numba: not usable.*pip install' report.txt
  if [[ $way == cuda* ]]; then
    # Only the tests come from the checkout, so that the installed package is the one imported.
    ln -sfn "$root/tests" tests
    env -i PATH=/usr/bin:/bin HOME="$work" "$way/bin/python" -m tests.installing.compile_kernels
  fi
  echo "$way: works"
done
