#!/bin/sh
# Exports the demo's digit classifier, links it into a firmware, and runs that under QEMU.
#     sh examples/firmware/run.sh [cortex-m4 | cortex-m55]
# On Debian it needs qemu-system-arm, gcc-arm-none-eabi and libnewlib-arm-none-eabi.
set -eu
target=${1:-cortex-m4}
case $target in
    cortex-m4) board=mps2-an386 ;;
    cortex-m55) board=mps3-an547 ;;
    *) echo "usage: run.sh [cortex-m4 | cortex-m55]" >&2; exit 2 ;;
esac
here=$(dirname "$0")
build=$(mktemp -d)
trap 'rm -r "$build"' EXIT

model=$(python -c 'from lanewise.demo import MODEL; print(MODEL)')
python -m lanewise export "$model" --target "$target" --name digits --dim batch=1 -o "$build"

arm-none-eabi-gcc -mcpu="$target" -mthumb -mfloat-abi=hard -O2 -I "$build" \
    -nostartfiles --specs=rdimon.specs -T "$here/board.ld" -Wl,-z,noexecstack \
    "$here/startup.c" "$here/main.c" "$build/digits.o" -o "$build/firmware.elf"

qemu-system-arm -M "$board" -nographic -semihosting -kernel "$build/firmware.elf" </dev/null
