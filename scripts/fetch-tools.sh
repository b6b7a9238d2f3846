#!/bin/sh
# Makes the programs of Debian packages available without root and without starting a service.
#
#     scripts/fetch-tools.sh prometheus prometheus-alertmanager
#
# A package whose programs are on PATH is left alone. The others are unpacked into .tools/bin.
# With --newest first, the packages come from Debian's testing suite, into .tools/newest/bin.
set -eu

tools=$(cd "$(dirname "$0")/.." && pwd)/.tools
newest=
if [ "${1-}" = --newest ]; then
    newest=yes tools=$tools/newest
    shift
fi

programs_of() {
    case $1 in
        prometheus) if [ "$newest" ]; then echo prometheus; else echo prometheus promtool; fi ;;
        victoria-metrics) echo victoria-metrics vmalert ;;
        prometheus-alertmanager) echo prometheus-alertmanager amtool ;;
        *) echo "$1" ;;
    esac
}

have_package() {
    for program in $(programs_of "$1"); do
        [ ! -x "$tools/bin/$program" ] || continue
        [ -z "$newest" ] || return 1
        # What Debian calls prometheus-alertmanager, its makers call alertmanager.
        command -v "$program" >/dev/null || command -v "${program#prometheus-}" >/dev/null || return 1
    done
}

give_up() {
    echo "fetch-tools: $2; install $1 with your package manager, or put on PATH: $(programs_of "$1")" >&2
    exit 1
}

use_testing_suite() {
    # shellcheck disable=SC2016 # apt expands this
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$')
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror testing main" \
        >sources.list
    echo "Dir::Etc::SourceList \"$work/sources.list\"; Dir::Etc::SourceParts \"-\";" >>apt.conf
}

download() {
    [ -z "$newest" ] && apt-get download "$1" && return
    # The machine's package lists will not do, and only root may refresh them: keep our own.
    if [ ! -d lists ]; then
        mkdir -p lists/partial cache
        cat >apt.conf <<CONF
Dir::State::Lists "$work/lists";
Dir::Cache "$work/cache";
Acquire::Languages "none";
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
CONF
        [ -z "$newest" ] || use_testing_suite
        apt-get -c apt.conf update || true # One unreachable source need not stop the others.
    fi
    apt-get -c apt.conf download "$1"
}

# Debian's Alertmanager reads its default templates from one fixed folder, has no flag for it, and
# will not start without them. So our copy gets a path of the same length that leads through file
# descriptor 9, and a launcher opens the unpacked folder there.
relocate_templates() {
    [ -f unpacked/usr/share/prometheus/alertmanager/default.tmpl ] || return 0
    home=$tools/alertmanager
    mkdir -p "$home"
    cp unpacked/usr/share/prometheus/alertmanager/*.tmpl "$home"
    LC_ALL=C sed -i 's|/usr/share/prometheus/alertmanager|/proc/self/fd/9///////////////////|g' \
        "unpacked/usr/bin/$1"
    mv -f "unpacked/usr/bin/$1" "$home/$1"
    cat >"unpacked/usr/bin/$1" <<LAUNCHER
#!/bin/sh
home=\$(dirname "\$(readlink -f "\$0")")/../alertmanager
exec "\$home/$1" "\$@" 9<"\$home"
LAUNCHER
    chmod +x "unpacked/usr/bin/$1"
}

fetch() {
    command -v apt-get >/dev/null || give_up "$1" "this machine has no apt-get"
    if [ -z "$work" ]; then
        mkdir -p "$tools/bin"
        work=$(mktemp -d "$tools/apt.XXXXXX")
        cd "$work"
    fi
    echo "fetch-tools: unpacking $1 into $tools/bin"
    download "$1" >apt.log 2>&1 || give_up "$1" "apt-get failed ($(tail -n 1 apt.log))"
    dpkg-deb --extract ./*.deb unpacked
    for program in $(programs_of "$1"); do
        [ -x "unpacked/usr/bin/$program" ] || give_up "$1" "the package has no program $program"
        if [ "$program" = prometheus-alertmanager ]; then
            relocate_templates "$program"
        fi
        mv -f "unpacked/usr/bin/$program" "$tools/bin/"
    done
    rm -rf unpacked ./*.deb
}

if [ $# -eq 0 ]; then
    echo "usage: $0 DEBIAN-PACKAGE..." >&2
    exit 2
fi
work=
trap 'rm -rf "$work"' EXIT
trap 'exit 130' HUP INT TERM
for package in "$@"; do
    have_package "$package" || fetch "$package"
done
