"""Compose's exporter service, with one Ray on the host and one in another container."""

from pathlib import Path

from lab import guest
from lab.guest import MIB, check, one, sh

LIMIT_MIB = 1000
# The file itself says to delete that block where NVIDIA's toolkit is missing.
Path("/run/no-gpu.yaml").write_text("services: {exporter: {deploy: !reset null}}\n")
sh("systemctl start docker")
sh(
    "GRAFANA_PASSWORD=unused SLACK_WEBHOOK_URL=unused docker compose"
    " -f deploy/compose/compose.yaml -f /run/no-gpu.yaml up --detach --no-build exporter"
)
exporter = guest.Exporter()
on_host = guest.Job("host").start_as_unit()
contained = guest.Job("contained").start_in_docker("--user=1000:100", f"--memory={LIMIT_MIB}m")


def two_rays():
    host_pid, inner_pid = on_host.ask("start_leaker"), contained.ask("start_leaker")
    status = exporter.with_actors(2)
    scope = one(status["scopes"], limit_bytes=LIMIT_MIB * MIB)["scope"]
    container = sh("docker inspect --format '{{.Id}}' contained").strip()
    check(container in scope, "the container is a scope, with its limit", scope)
    guest.check_actor(status, host_pid, "host")
    guest.check_actor(status, inner_pid, scope)
    guest.check_sight(status, "owned_objects")

    on_host.end()
    guest.check_rays_threshold(contained, exporter, scope)
    incident = exporter.incident("ray_oom_kill")
    check(incident["scope"] == scope, "the kill is in the container's scope", incident)
    guest.check_blames_leak(incident, inner_pid)
    incidents = exporter.status()["incidents"]
    check(len(incidents) == 1, "the clean end of the host's Ray is no incident", incidents)
    verdict = sh(
        f"docker exec ray-memory-exporter-1 ray-memory-exporter explain {incident['file']}"
    )
    check(f"Leaker (pid {inner_pid}" in verdict, "explain reads the file in the volume", verdict)


guest.run_parts(two_rays)
