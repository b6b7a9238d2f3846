import pytest

from ray_memory_exporter.cli import build_parser
from ray_memory_exporter.forecast.buffers import Buffer
from ray_memory_exporter.forecast.settings import ForecastSettings
from ray_memory_exporter.model.collect_settings import LogFile, Pattern
from ray_memory_exporter.settings import ConfigFile, load_config, read_settings
from ray_memory_exporter.support.errors import UserError

GOOD = """\
patterns:
  - regex: 'trop long: \\d+ é'
  - {event: reward_timeout, regex: timed out}
log_files:
  - /var/log/train.log
  - {path: /runs/*/out.log, group: runs}
spill_directories: [/mnt/spill]
disk_threshold: 0.9
forecast:
  leak_horizon_seconds: 12h
  leak_hold_seconds: 600
  leak_least_rise_ratio: 1e-3
"""


def load(tmp_path, content):
    path = tmp_path / "config.yml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_it_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    assert load(tmp_path, GOOD.replace("\n", newline).encode(encoding)) == ConfigFile(
        (Pattern(r"trop long: \d+ é", "token_overflow"), Pattern("timed out", "reward_timeout")),
        (LogFile("/var/log/train.log", "train.log"), LogFile("/runs/*/out.log", "runs")),
        ("/mnt/spill",),
        0.9,
        ForecastSettings(
            leak_horizon_seconds=43200, leak_hold_seconds=600, leak_least_rise_ratio=0.001
        ),
    )


@pytest.mark.parametrize("content", ["", "# nothing yet\n", "---\n", "patterns:\nforecast:\n"])
def test_an_empty_file_is_the_default(tmp_path, content):
    assert load(tmp_path, content) == ConfigFile()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("pattern: []", "unknown key 'pattern' in the file; did you mean 'patterns'?"),
        ("patterns: [{regex: a, name: b}]", "unknown key 'name' in item 1 of patterns"),
        ("patterns: [{regex: '('}]", "is not a regular expression"),
        ("patterns: [{regex: 'a*'}]", "matches the empty string"),
        ("patterns: [{regex: 404}]", "must be text"),
        ("patterns: [{event: My Event, regex: a}]", "a name like my_event"),
        ("patterns: [{event: a}]", "regex in item 1 of patterns is missing"),
        ('patterns: [{regex: "\\d"}]', "single quotes"),
        ('patterns: [{regex: "\\bword"}]', "single quotes"),
        ("patterns: abc", "must be a list"),
        ("log_files: [train.log]", "must be an absolute path"),
        ("disk_threshold: 95", "up to 1, such as 0.95"),
        ("disk_threshold: 0,9", "up to 1, such as 0.95"),
        ("disk_threshold: 0.9\ndisk_threshold: 0.8", "line 2: 'disk_threshold' is given twice"),
        ("patterns:\n\t- a", "line 2: YAML does not allow a tab"),
        ("disk_threshold: 0.9\n---\npatterns: []", "2 YAML documents"),
        ("patterns:\n- regex: too\xa0long", "line 2: a no-break space"),
        ("patterns: [{regex: a}, {regx: a}]", "'regx' in item 2 of patterns; did you mean 'regex'"),
        ("spill_directories: [/a, 5]", "item 2 of spill_directories must be text"),
        ("log_files: [{path: /a, group: 5}]", "group in item 1 of log_files must be text"),
        ("disk_threshold: yes", "disk_threshold must be a number"),
        ("5: a", "unknown key 5 in the file"),
        ("forecast: 12h", "forecast must be a mapping of leak_"),
        ("forecast: {leak_horizon: 1}", "in forecast; did you mean 'leak_horizon_seconds'"),
        ("forecast: {leak_hold_seconds: long}", "leak_hold_seconds in forecast must be seconds"),
        ("forecast: {leak_hold_seconds: .nan}", "from 1 second to 30 days"),
        ("forecast: {leak_horizon_seconds: 5m}", "must be below leak_horizon_seconds"),
        ("alerts: {gpu_high_ratio: 97}", "gpu_high_ratio in alerts must be a number above 0"),
        ("alerts: {shutdown_seconds: 1h}", "shutdown_seconds (3600) must be below event_seconds"),
        ("alerts: {leak_hold_seconds: 1h}", "leak_hold_seconds belongs in the section forecast"),
        ("gpu_high_ratio: 0.9", "gpu_high_ratio belongs in the section alerts"),
        ("alerts: {scrape_gap_seconds: 1m}", "acts only in Prometheus; give it to bundle"),
        ("pattern:", "unknown key 'pattern'"),
        ("- a", "must be a mapping"),
        ("guard: {restart: ['Env,Trainer']}", "item 1 of restart in guard takes one class"),
        ("guard: {caps: [{group: 'A, B', size: 1G}]}", "takes one class"),
        ("buffers: ['A, B']", "takes one class"),
        ("buffers: [Replay=lots]", "item 1 of buffers must be a size"),
        ("log_files: [/é]".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_in_one_line(tmp_path, content, cause):
    with pytest.raises(UserError) as error:
        load(tmp_path, content)
    assert cause in str(error.value) and "config.yml" in str(error.value)
    assert "\n" not in str(error.value)


def test_buffers_from_flags_come_before_those_of_the_file(tmp_path):
    load(tmp_path, "buffers: [Cache]")
    words = ["--buffer=Replay*=2GiB", "--buffer", "Log", f"--config.file={tmp_path}/config.yml"]
    buffers = read_settings(build_parser(words).parse_args(words)).file.buffers
    assert buffers == (Buffer("Replay*", 2 << 30), Buffer("Log"), Buffer("Cache"))


def test_a_class_in_the_file_is_read_as_its_flag_is(tmp_path):
    config = load(tmp_path, "buffers: [Replay*=2GiB]\nguard: {restart: [' Env']}")
    assert (config.buffers, config.guard.restart) == ((Buffer("Replay*", 2 << 30),), ("Env",))
