"""A raylet's command line, and the settings that Ray keeps elsewhere."""

import base64
import contextlib
import json
import os
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ray_memory_exporter.support.text import label

DEFAULT_THRESHOLD = 0.95
_MAX_SPILL_DIRECTORIES = 16
_QUIET_LEVELS = ("warning", "error", "fatal")


@dataclass(frozen=True)
class RayletFlags:
    ray_session: str
    node_id: str  # empty on old releases, which only log it
    node_address: str
    session_dir: str
    log_dir: str
    fallback_dir: str
    default_spill_dir: str
    spill_folder: str  # its name in a spill directory
    out_name: str  # empty on releases that do not say
    store_capacity: int | None
    metrics_port: int | None
    dashboard_port: int | None
    has_full_agent: bool  # which serves the metrics port, as that of minimal Ray does not

    @property
    def counts_active_cache(self) -> bool:
        """Ray 2.6 counts active page cache as used and 2.47 does not. Of the two, only the later
        has a `--node_id` flag."""
        return not self.node_id


def parse_flags(command: Sequence[str]) -> dict[str, str]:
    pairs = (word[2:].partition("=") for word in command if word.startswith("--"))
    return {name.replace("-", "_"): value for name, _, value in pairs}


def raylet_flags(command: Sequence[str]) -> RayletFlags | None:
    """Returns a raylet's flags, or None if this is some other program of that name."""
    flags = parse_flags(command)
    log_dir = flags.get("log_dir", "")
    session_dir = flags.get("session_dir") or os.path.dirname(log_dir)
    if not session_dir:
        return None
    node_id = label(flags.get("node_id", "")).replace("/", "_")
    dashboard = re.search(r"--webui=\S*:(\d+)", flags.get("python_worker_command", ""))
    agent = flags.get("dashboard_agent_command", "").split()
    return RayletFlags(
        ray_session=label(flags.get("session_name") or os.path.basename(session_dir)),
        node_id=node_id,
        node_address=flags.get("node_ip_address", ""),
        session_dir=session_dir,
        log_dir=log_dir or os.path.join(session_dir, "logs"),
        fallback_dir=flags.get("fallback_directory") or flags.get("temp_dir") or session_dir,
        default_spill_dir=flags.get("fallback_directory") or session_dir,
        spill_folder=f"ray_spilled_objects_{node_id}" if node_id else "ray_spilled_objects",
        out_name=os.path.basename(flags.get("stdout_filepath", "")),
        store_capacity=whole_number(flags.get("object_store_memory", "")),
        metrics_port=whole_number(flags.get("metrics_export_port", "")),
        dashboard_port=whole_number(dashboard[1]) if dashboard else None,
        has_full_agent=bool(agent) and "--minimal" not in agent,
    )


def whole_number(text: str) -> int | None:
    return int(text) or None if re.fullmatch(r"[0-9]{1,18}", text) else None


def system_config(gcs_command: Sequence[str]) -> dict[str, Any]:
    """`_system_config`, which only the head's GCS carries."""
    with contextlib.suppress(ValueError, RecursionError):
        config = json.loads(base64.b64decode(parse_flags(gcs_command).get("config_list", "")))
        if isinstance(config, dict):
            return config
    return {}


@dataclass(frozen=True)
class RaySettings:
    memory_fraction: float = DEFAULT_THRESHOLD
    min_free_bytes: int | None = None
    disk_threshold: float = DEFAULT_THRESHOLD
    spill_dirs: tuple[str, ...] = ()
    logs_its_stop: bool = True
    counts_swap: bool = False

    def kill_threshold(self, total: int) -> int:
        """Returns the threshold as Ray computes it, in single precision, to match to the byte."""
        threshold = int(_single(_single(total) * _single(self.memory_fraction)))
        if self.min_free_bytes is None:
            return threshold
        return max(threshold, total - self.min_free_bytes)


def _single(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


def ray_settings(environment: Mapping[str, str], config: Mapping[str, Any]) -> RaySettings:
    def setting(name: str) -> Any:
        return config.get(name, environment.get(f"RAY_{name}"))

    def ratio(name: str) -> float:
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if 0 <= (value := float(setting(name))) <= 1:
                return value
        return DEFAULT_THRESHOLD

    return RaySettings(
        memory_fraction=ratio("memory_usage_threshold"),
        min_free_bytes=whole_number(str(setting("min_memory_free_bytes"))),
        disk_threshold=ratio("local_fs_capacity_threshold"),
        spill_dirs=_spill_dirs(setting("object_spilling_config")),
        logs_its_stop=environment.get("RAY_BACKEND_LOG_LEVEL", "").lower() not in _QUIET_LEVELS,
        counts_swap=str(setting("count_swap_in_memory_monitor")).lower() in ("1", "true"),
    )


def _spill_dirs(spilling: Any) -> tuple[str, ...]:
    with contextlib.suppress(TypeError, ValueError, KeyError, RecursionError):
        paths = json.loads(spilling)["params"]["directory_path"]
        paths = [paths] if isinstance(paths, str) else list(paths)
        return tuple(path for path in paths if isinstance(path, str))[:_MAX_SPILL_DIRECTORIES]
    return ()
