#!/bin/sh
# Builds the guest's second disk: this working tree, installed and built into the image.
# shellcheck source=lab/common.sh
. "$(dirname "$0")/common.sh"

rm -rf "$lab/project/src"
mkdir "$lab/project/src"
git ls-files --cached --others --exclude-standard | tar -c --ignore-failed-read -T - |
    tar -x -C "$lab/project/src"
product=$(find exporter pyproject.toml deploy/Dockerfile deploy/keep-running.sh lab/install.sh \
    -name __pycache__ -prune -o -type f -exec cksum {} + | sort | cksum)
if [ "$product" != "$(cat "$lab/installed" 2>/dev/null)" ]; then
    rm -f "$lab/installed"
    download_wheels '.[auth]' hatchling
    in_root <lab/install.sh
    echo "$product" >"$lab/installed"
fi
make_disk "$lab/project" "$lab/project.img" 4G
