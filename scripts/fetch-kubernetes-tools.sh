#!/bin/sh
# Puts the programs that check deploy/ into .tools/bin, from conda-forge and without root.
#
# A program that is on PATH is left alone. The tests skip what needs one that is missing.
set -eu

tools=$(cd "$(dirname "$0")/.." && pwd)/.tools

package_of() {
    case $1 in
        kube-apiserver) echo kubernetes-server ;;
        kubectl) echo kubernetes-client ;;
        helm) echo kubernetes-helm ;;
        *) echo "$1" ;;
    esac
}

missing=
packages=
for program in kube-apiserver etcd kubectl helm docker-compose shellcheck; do
    if ! command -v "$program" >/dev/null && [ ! -x "$tools/bin/$program" ]; then
        missing="$missing $program"
        packages="$packages $(package_of "$program")"
    fi
done
[ -n "$missing" ] || exit 0

if ! command -v micromamba >/dev/null; then
    echo "fetch-kubernetes-tools: no micromamba, so the tests that need these will skip:$missing"
    exit 0
fi

echo "fetch-kubernetes-tools: installing into $tools/bin:$missing"
prefix=$tools/conda
action=create
[ ! -d "$prefix/conda-meta" ] || action=install
mkdir -p "$tools/bin"
# shellcheck disable=SC2086 # one word for each package
micromamba "$action" --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
    $packages
for program in $missing; do
    if [ ! -x "$prefix/bin/$program" ]; then
        echo "fetch-kubernetes-tools: $(package_of "$program") has no program $program" >&2
        exit 1
    fi
    ln -sf "../conda/bin/$program" "$tools/bin/$program"
done
