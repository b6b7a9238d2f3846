#!/bin/sh
# run.sh [SCENARIO[:PART,...]...]: runs each in a fresh guest; with no name, all of lab/scenarios.
# Only the parts of `sidecar` can run alone; elsewhere a part may need the ones before it. Results
# go to .tools/lab/results. Delete .tools/lab to build the guest anew. It has one core and no GPU.
# shellcheck source=lab/common.sh
. "$(dirname "$0")/common.sh"
need qemu-system-x86_64 mke2fs debugfs

all=$(find lab/scenarios -name '*.py' -exec basename {} .py \; | sort | xargs)
for scenario; do
    file=lab/scenarios/${scenario%:*}.py
    if [ ! -f "$file" ]; then
        echo "lab: there is no scenario ${scenario%:*}; choose from: $all" >&2
        exit 2
    fi
    for part in $(echo "$scenario" | cut -s -d: -f2 | tr , ' '); do
        sed -n '/^guest.run_parts(/,$p' "$file" | grep -qw -- "$part" && continue
        echo "lab: there is no part $part; the last line of $file lists them" >&2
        exit 2
    done
done
[ -f "$lab/root.img" ] || lab/build.sh
# Guests only read the disks that they share, so different scenarios can run side by side.
flock "$lab/lock" lab/pack.sh

# With -icount the guest's clock counts instructions, so no timeout fires however slow the
# emulation is. Newer processors' string instructions and random addresses only slow it down.
boot() (
    # shellcheck disable=SC3045 # dash and bash both have it
    ulimit -t 3600
    exec qemu-system-x86_64 -accel tcg,tb-size=1024 -icount shift=0,sleep=off -cpu Nehalem \
        -smp 1 -m 5G -nic none -nodefaults -display none -no-reboot -device virtio-rng-pci \
        -kernel "$lab/root/vmlinuz" -initrd "$lab/root/initrd.img" \
        -append "root=/dev/vda rw console=ttyS0 quiet panic=-1 mitigations=off norandmaps
            init_on_alloc=0 systemd.unit=lab.service systemd.setenv=SCENARIO=$1" \
        -drive "file=$lab/root.img,format=raw,if=virtio,snapshot=on" \
        -drive "file=$lab/project.img,format=raw,if=virtio,snapshot=on" \
        -drive "file=$2.img,format=raw,if=virtio" \
        -serial "file:$2/console.log" -serial stdio </dev/null
)

failed=
# shellcheck disable=SC2048 # one word for each scenario
for scenario in ${*:-$all}; do
    results=$lab/results/${scenario%:*} began=$(date +%s)
    rm -rf "$results"
    mkdir -p "$results"
    make_disk "$results" "$results.img" 512M
    echo "== $scenario"
    boot "$scenario" "$results" | tee "$results/checks.log"
    debugfs -R "rdump / \"$results\"" "$results.img" 2>/dev/null
    rm "$results.img"
    outcome=passed
    [ -f "$results/passed" ] || outcome=FAILED failed=yes
    echo "== $scenario $outcome in $(($(date +%s) - began)) s; its logs are in $results"
done
[ -z "$failed" ]
