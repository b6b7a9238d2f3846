# shellcheck shell=sh
# What build.sh and run.sh share. Both work from the repository's root.
set -eu
cd "$(dirname "$0")/.."
lab=$PWD/.tools/lab

need() {
    for program; do
        command -v "$program" >/dev/null && continue
        echo "lab: $program is missing; see docs/development.md#the-lab" >&2
        exit 1
    done
}
if [ "$(id -u)" != 0 ]; then
    echo "lab: building the guest's disks needs root" >&2
    exit 1
fi

# download_wheels REQUIREMENTS...: for the guest's Python, from wherever this machine's pip looks.
download_wheels() {
    .venv/bin/python -m pip download --quiet --dest "$lab/project/wheels" --only-binary :all: \
        --python-version 3.13 --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 "$@"
}

# in_root: runs standard input among the guest's files, at this machine's speed. The script has no
# network, and its mounts and processes end with it.
in_root() {
    # shellcheck disable=SC2016 # the inner shell expands these
    unshare --mount --pid --net --fork --kill-child sh -euc '
        mount --bind "$1/root" "$1/root"
        mount --bind "$1/project" "$1/root/lab"
        mount --rbind /dev "$1/root/dev"
        mount -t proc proc "$1/root/proc"
        mount -t sysfs -o ro sysfs "$1/root/sys"
        mount -t tmpfs tmpfs "$1/root/run"
        exec chroot "$1/root" env -i HOME=/root PATH=/usr/local/bin:/usr/sbin:/usr/bin \
            PIP_NO_INDEX=1 PIP_FIND_LINKS=/lab/wheels PIP_NO_CACHE_DIR=1 sh -eu' sh "$lab"
}

# make_disk FOLDER FILE SIZE: a guest that is running keeps the old disk.
make_disk() {
    rm -f "$2.new"
    mke2fs -q -t ext4 -O ^has_journal -d "$1" "$2.new" "$3" >/dev/null
    mv "$2.new" "$2"
}
