# shellcheck shell=sh
# Fills the second disk. It runs among the guest's files but at the host's speed; see `in_root`.
export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
cd /lab/src || exit 1
rm -rf /lab/exporter /lab/containerd /tmp/exporter.image

# save_image NAME FILE
save_image() {
    buildah push --quiet "$1" "docker-archive:$2:$1"
}

# make_image NAME FILE CONTENT SETTINGS...
make_image() {
    name=$1 file=$2 container=$(buildah from scratch)
    buildah add --quiet "$container" "$3" / >/dev/null
    shift 3
    buildah config "$@" "$container"
    buildah commit --quiet --rm "$container" "$name" >/dev/null
    save_image "$name" "$file"
}

# The guest reaches no registry, so Debian's Python stands in for the Dockerfile's base image.
[ -f /tmp/pause.image ] || make_image localhost/pause:lab /tmp/pause.image /usr/bin/catatonit \
    --entrypoint '["/catatonit", "-P"]'
[ -f /tmp/python.image ] || make_image docker.io/library/python:3.11-slim /tmp/python.image \
    /tmp/python.tar --env PATH=/usr/bin --env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/wheels
[ -f /tmp/ray.image ] || make_image localhost/ray:lab /tmp/ray.image /tmp/python.tar \
    --env PATH=/usr/bin --env PYTHONPATH=/lab/src/lab/site
image=docker.io/library/ray-memory-exporter:latest
# Buildah's own limits are higher than a sandbox may allow.
buildah build --quiet --ulimit nofile=4096:4096 --ulimit nproc=4096:4096 --network host \
    --volume /lab/wheels:/wheels:ro -f deploy/Dockerfile -t "$image" . >/dev/null </dev/null
save_image "$image" /tmp/exporter.image
buildah rmi "$image" >/dev/null

# Docker and the kubelet both find their images in containerd's store.
printf '%s\n' 'version = 2' 'disabled_plugins = ["io.containerd.grpc.v1.cri"]' >/run/import.toml
containerd --config /run/import.toml --root /lab/containerd --log-level error &
until [ -S /run/containerd/containerd.sock ]; do
    kill -0 $!
    sleep 0.1
done
for namespace in moby k8s.io; do
    for file in /tmp/*.image; do ctr --namespace "$namespace" images import "$file" >/dev/null; done
done
kill $!
wait

python -m venv --without-pip /lab/exporter
python -m pip --python /lab/exporter/bin/python install --quiet ".[auth]"
