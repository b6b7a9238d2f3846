import json

import pytest

from ray_memory_exporter.cli import main

GIB, START = 1 << 30, 1_780_000_000


def reading(seconds, leak=0, **changes):
    processes = [[1001, "Trainer", 6 * GIB], [1002, "Env\x1b", GIB + leak]]
    sizes = {
        "limit_bytes": 64 * GIB,
        "kill_threshold_bytes": 61 * GIB,
        "used_bytes": 9 * GIB + leak,
    }
    return json.dumps({"time": START + seconds, **sizes, "processes": processes} | changes)


def call(began, ended, rise=0, **changes):
    times = {"began": START + began, "ended": ended and START + ended}
    sizes = {"level_bytes": GIB, "rise_bytes": rise, "kept_bytes": 0 if ended else rise}
    return {"pid": 1002, "method": "save\x1b", **times, **sizes} | changes


def leak(spacing):
    """It would kill after 5.2 hours, and is freed after 4."""
    times = range(0, 5 * 3600, spacing)
    return [reading(t, 10 * GIB * t // 3600 if t < 4 * 3600 else 0) for t in times]


@pytest.fixture
def replay(tmp_path, capsys):
    def run(text, *flags, encoding="utf-8"):
        (tmp_path / "readings").write_text(text, encoding, newline="")
        return main(["replay", str(tmp_path / "readings"), *flags]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("spacing", [5, 60, 300])
def test_each_change_is_one_line_at_any_spacing(replay, spacing):
    status, out, err = replay("\n".join(leak(spacing)), "--json")
    fired, resolved = map(json.loads, out.splitlines())
    named = {"alert": "RayProcessMemoryLeak", "group": "Env\x1b", "pid": 1002}
    assert (status, err) == (0, "")
    assert fired.items() >= (named | {"state": "firing"}).items() and fired["time"] < START + 5400
    assert fired["time"] + fired["seconds_left"] - START == pytest.approx(5.2 * 3600, rel=0.03)
    assert resolved.items() >= (named | {"state": "resolved", "time": START + 4 * 3600}).items()


def test_a_file_as_windows_saves_it_reads_the_same_and_names_stay_text(replay):
    _, clean, _ = replay("\n".join(leak(60)))
    assert replay("\r\n\r\n".join(leak(60)), encoding="utf-8-sig") == (0, clean, "")
    assert "firing    RayProcessMemoryLeak  Env\\x1b (pid 1002)  about " in clean


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{time", "it is not JSON"),
        ("[1]", "it must be one JSON object"),
        ('{"time": 1}', "limit_bytes is missing"),
        (reading(-1), "its time is before"),
        (reading(9, time=START * 1000), "time must be seconds since 1970"),
        (reading(9, used_bytes="9GiB"), 'used_bytes must be a number of bytes, not "9GiB"'),
        (reading(9, used_bytes=float("nan")), "used_bytes must be a number of bytes, not NaN"),
        (reading(9, limit_bytes=0), "limit_bytes must be a number of bytes, not 0"),
        (reading(9, processes=[[1, "A"]]), "a process must be [pid, group, bytes]"),
        (reading(9, processes=[[1, "A", -1]]), "a process must be [pid, group, bytes]"),
        (reading(9, processes=[[1, "A", 1], [1, "B", 1]]), "pid 1 is listed twice"),
        (reading(9, calls={"pid": 1}), "calls must be a list of objects"),
        (reading(9, calls=[[1002]]), "a call must be an object, not [1002]"),
        (reading(9, calls=[{"pid": 1002}]), "a call's method is missing"),
        (reading(9, calls=[call(1, 2, -1)]), "a call's rise_bytes must be a number of bytes"),
        (reading(9, calls=[call(1, 2, calls=0)]), "a call's calls must be a whole number from 1"),
        (reading(9, calls=[call(2, 1)]), "a call ended before it began"),
    ],
)
def test_a_bad_line_gets_its_number_and_the_cause(replay, line, cause):
    status, _, err = replay(f"{reading(0)}\n\n{line}\n")
    assert status == 1 and f"line 3: {cause}" in err and err.count("\n") == 1


def test_with_calls_it_names_the_method_that_will_not_fit(replay):
    lines = []
    for number in range(10):
        at, rise = 300 * number, (30 + 2 * number) * GIB
        lines += [reading(at + seconds) for seconds in range(0, 250, 25)]
        lines.append(reading(at + 260, rise, calls=[call(at + 250, None, rise)]))
        lines.append(reading(at + 280, calls=[call(at + 250, at + 270, rise)]))
    _, out, _ = replay("\n".join(lines))
    assert "firing    RayMemoryRunningOut  Env\\x1b.save\\x1b (pid 1002)" in out


def test_an_empty_file_is_refused(replay):
    assert "holds no readings" in replay("\n")[2]


@pytest.mark.parametrize(
    ("item", "warnings"),
    [("'Env*'", 0), ("{group: 'Env*', size: 45GiB}", 0), ("{group: 'Env*', size: 20GiB}", 1)],
)
def test_it_heeds_the_buffers_of_a_config_file(replay, tmp_path, item, warnings):
    (config := tmp_path / "config.yml").write_text(f"buffers: [{item}]")
    _, out, _ = replay("\n".join(leak(60)), "--config.file", str(config))
    assert out.endswith(f"Warnings: {warnings}.\n")
