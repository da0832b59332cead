#!/usr/bin/env bash
# Everything that needs a GPU, in under ten minutes, from an uninstalled checkout with no network.
#
#   tests/on_gpu.sh FOLDER
#
# Each step has a time limit and the next runs whatever happened. Start with FOLDER/summary.txt.
#
#   PYTHON    the interpreter (python3)
#   ROWS      the benchmark rows to time and sweep (all)
#   TESTS     the test files to run (all)
#   CHECKED   pytest's arguments under compute-sanitizer (the recorded peer results)
#   DEADLINE  the second at which testing and precompiling stop (160)
#   REHEARSE  if set, use the stubbed driver and shrunken rows, and no GPU
set -u
mkdir -p "${1:?usage: tests/on_gpu.sh FOLDER}" || exit
folder=$(cd "$1" && pwd)
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin

python=${PYTHON:-python3}
rows=${ROWS:-$("$python" -c 'from tests.benchmarks.cases import GPU_TARGETS; print(*GPU_TARGETS)')}
tests=${TESTS:-$(find tests -name 'test_*.py' -not -path 'tests/benchmarks/*' | sort)}
read -ra checked <<<"${CHECKED:-tests/conformance}"
pytest=("$python" -m pytest -m gpu -q --tb=short -p no:cacheprovider)
sweep=("$python" -m tests.benchmarks.sweep)
patience=1
if [[ ${REHEARSE:-} ]]; then
  pytest+=(-p tests.cuda.stub_driver -p tests.benchmarks.rehearsal)
  sweep+=(--rehearse --most 1 --only forward-nhwc-float32)
  patience=20
fi
(cd "$folder" && rm -f summary.txt {tests,benchmarks,sanitizer}.log {roi,window,odd}.json tables.md sweep.txt)

note() { echo "$1" | tee -a "$folder/summary.txt"; }

# step NAME SECONDS FILE COMMAND...: adds the output to FILE in one piece, and a line to the summary.
# A late command gets $signal, and the verdict $late. An interrupt lets pytest report, but it would
# wait for NVRTC, so a command that has nothing to save is killed.
signal=INT late="OUT OF TIME"
step() {
  local name=$1 limit=$(($2 * patience)) file=$folder/$3 began=$SECONDS output status verdict
  shift 3
  output=$(timeout --signal=$signal --kill-after=5 "$limit" "$@" 2>&1)
  status=$?
  case $status in
    0) verdict=passed ;;
    5) verdict="nothing to run" ;;
    *) verdict="FAILED ($status)" ;;
  esac
  if ((status == 124 || status == 137 && SECONDS - began >= limit)); then verdict=$late; fi
  printf '#### %s\n\n%s\n\n' "$name" "$output" >>"$file"
  note "$name: $verdict, $((SECONDS - began)) s"
}

step versions 25 summary.txt "$python" -c '
import platform, cupy, torch, torchvision
print("Python", platform.python_version())
for module in cupy, torch, torchvision:
    print(module.__name__, module.__version__)'
if [[ -z ${REHEARSE:-} ]]; then
  step card 5 summary.txt nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv
  # Otherwise every test would skip, and pass.
  step "CuPy finds a GPU" 10 summary.txt "$python" -c 'import cupy; cupy.cuda.Device().synchronize()'
fi

# Compiling takes longer than running, so test files run side by side, and meanwhile the kernels
# of the benchmarks and the sweep go into CuPy's cache. Nothing is timed until they have all ended.
deadline=${DEADLINE:-$((160 * patience))}
cores=$(env -u OMP_NUM_THREADS nproc)
side_by_side() {
  while (($(jobs -pr | wc -l) >= (cores < 16 ? cores : 16))); do wait -n; done
  local left=$((deadline - SECONDS))
  if ((left > 0)); then
    OMP_NUM_THREADS=1 patience=1 step "$1" "$left" tests.log "${@:2}" &
  else
    note "$1: $late, not begun"
  fi
}
# Compiling has its own queue, which slow tests cannot hold up, and the benchmarks' kernels lead it.
# Whatever it leaves is compiled at its first use, so being late is no failure.
(
  signal=KILL late="left for later"
  for row in $rows; do side_by_side "compiling $row" "${sweep[@]}" "$row" --compile --most 0; done
  for row in $rows; do
    side_by_side "compiling the sweep of $row" nice "${sweep[@]}" "$row" --compile
  done
  wait
) &
(
  for file in $tests; do side_by_side "$file" "${pytest[@]}" "$file"; done
  wait
) &
wait

# Separate processes, since a fault on the GPU ends all later work in its own.
selected=$(printf '%s- or ' $rows)
windows='stem- or transition- or inception- or video- or global-'
benchmark() {
  step "$1 benchmarks" "$2" benchmarks.log "${pytest[@]}" "${@:3}" --benchmark-quiet \
    --save-each="$folder/$1.json"
}
benchmark roi 170 tests/benchmarks/test_gpu.py -k "(${selected% or }) and not ($windows)"
benchmark window 60 tests/benchmarks/test_gpu.py -k "(${selected% or }) and ($windows)"
benchmark odd 80 tests/benchmarks/test_gpu_odd_shapes.py
mapfile -t saved < <(find "$folder" -maxdepth 1 -regex '.*/\(roi\|window\|odd\).json' -size +0)
step tables 10 tables.md "$python" -m tests.benchmarks.report "${saved[@]}"

sanitize() {
  step "$1" 45 sanitizer.log compute-sanitizer --tool "$@" --error-exitcode 1 \
    "${pytest[@]}" -p tests.benchmarks.unpooled "${checked[@]}"
}
# Libraries probe with CUDA calls that are meant to fail, which memcheck would count as errors.
sanitize memcheck --report-api-errors no &
sanitize racecheck &
wait

# The sweep shares out what is left, a process for each row.
remaining=$(wc -w <<<"$rows")
for row in $rows; do
  share=$(((570 * patience - SECONDS) / patience / remaining--))
  if ((share > 1)); then
    signal=KILL step "sweep of $row" "$share" sweep.txt "${sweep[@]}" "$row"
  else
    note "sweep of $row: $late, not begun"
  fi
done

! grep -qE 'FAILED|OUT OF TIME' "$folder/summary.txt"
