#!/bin/sh
# Builds the guest's first disk: Debian 13 with Ray, Docker, a kubelet and Slurm, and nothing of
# the exporter. run.sh puts that on a second disk.
# shellcheck source=lab/common.sh
. "$(dirname "$0")/common.sh"
need mmdebstrap micromamba mke2fs

# bootstrap PACKAGES TARGET: from this machine's Debian mirror, by its apt's own proxy and rules.
bootstrap() {
    # shellcheck disable=SC2016 # apt expands this
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$')
    apt-config dump | sed -n '/^Acquire::\(Check-\|http\)/p' >"$lab/apt.conf"
    # mmdebstrap installs under a policy-rc.d that starts no service.
    unshare --mount-proc --pid --fork --kill-child mmdebstrap --variant=apt \
        --aptopt="$lab/apt.conf" --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' --dpkgopt=force-unsafe-io \
        --include="python3-pip python3-venv python-is-python3 $1" trixie "$2" "$mirror"
}

rm -rf "$lab"
mkdir -p "$lab/project"
bootstrap "linux-image-cloud-amd64 systemd-sysv dbus udev iproute2 procps apparmor
    docker.io docker-cli docker-compose buildah netavark catatonit containernetworking-plugins
    slurmd slurmctld slurm-client munge python3-yaml" "$lab/root"
bootstrap "" "$lab/root/tmp/python.tar"
micromamba create --yes --quiet --prefix "$lab/conda" --override-channels --channel conda-forge \
    kubernetes-node=1.34 kubernetes-helm
cp "$lab/conda/bin/kubelet" "$lab/conda/bin/helm" "$lab/root/usr/local/bin"
download_wheels --requirement requirements/ray-newest.txt

mkdir "$lab/root/lab" "$lab/root/results"
cp lab/lab.service "$lab/root/etc/systemd/system"
in_root <<'SCRIPT'
# Ray's dashboard and agents cost minutes under emulation, so most scenarios do without them.
for each in ray:ray ray-default:ray[default]; do
    python -m venv --without-pip "/opt/${each%:*}"
    python -m pip --python "/opt/${each%:*}/bin/python" install --quiet "${each#*:}"
done
useradd --create-home --uid 1000 --gid 100 ray
ln -s /lab/exporter /opt/ray-memory-exporter
echo lab >/etc/hostname
echo "127.0.0.1 localhost lab" >/etc/hosts
printf '%s\n' "/dev/vdb /lab ext4 noatime" "/dev/vdc /results ext4 noatime" >/etc/fstab
# Each scenario starts what it needs.
rm -f /etc/systemd/system/*.wants/*
systemctl mask tmp.mount
SCRIPT
make_disk "$lab/root" "$lab/root.img" 8G
