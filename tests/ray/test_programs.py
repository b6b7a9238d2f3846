import pytest
from hypothesis import given
from hypothesis import strategies as st

from ray_memory_exporter.ray import metrics_port
from ray_memory_exporter.ray.flags import ray_settings, raylet_flags, system_config
from ray_memory_exporter.ray.programs import describe
from ray_memory_exporter.support.text import MAX_LABEL_LENGTH, label


@pytest.mark.parametrize(
    ("name", "command", "program"),
    [
        ("python", "/env/bin/python3.11 -u /jobs/train.py --key=SECRET", "train.py"),
        (
            "python",
            "python -X dev -W ignore -m verl.trainer.main_ppo SECRET",
            "verl.trainer.main_ppo",
        ),
        ("python", "python -umtorch.distributed.run SECRET", "torch.distributed.run"),
        ("python", "python -c SECRET SECRET", "python"),
        ("python", "python -uc SECRET", "python"),
        ("python", "python - SECRET", "python"),
        ("python.exe", r"C:\env\python.exe C:\jobs\train.py", "train.py"),
        ("prometheus-aler", "/bin/prometheus-alertmanager SECRET", "prometheus-alertmanager"),
        ("curl", "curl https://user:SECRET@host/", "curl"),
        ("ray::Env.step", "ray::Env.step", "worker"),
        ("python", "python -m ray_memory_exporter.sources.nvml_helper", "memory-exporter"),
        ("python", "python -Sm ray_memory_exporter.run.cluster.node_watcher", "memory-exporter"),
        ("sh", "sh -c X sh python -c X ray_memory_exporter.run.cluster.keeper", "memory-exporter"),
    ],
)
def test_a_program_is_named_without_its_arguments(name, command, program):
    assert describe(name, command.split(), {}).program == program


@pytest.mark.parametrize(
    "title", ["postgres: user SECRET", "tool --url=https://host/SECRET", "python a/SECRET"]
)
def test_a_command_line_that_was_written_over_is_not_trusted(title):
    assert "SECRET" not in str(
        describe("tool", [title], {"RANK": "SECRET", "RAY_JOB_ID": "SECRET"})
    )


@pytest.mark.parametrize(
    ("title", "actor_class"),
    [("ray::Env.step", "Env"), ("ray::Env", "Env"), ("ray::IDLE", ""), ("ray::my_task", "")],
)
def test_a_title_suggests_a_class(title, actor_class):
    assert describe("x", [title], {}).title_class == actor_class


@given(st.binary(max_size=300), st.binary(max_size=300), st.binary(max_size=200))
def test_different_names_give_different_printable_labels(one, other, prefix):
    labels = label(prefix + one), label(prefix + other)
    assert (labels[0] == labels[1]) == (one == other)
    assert all(each.isprintable() and len(each) <= MAX_LABEL_LENGTH for each in labels)


FLAGS = (
    "--session_dir=",
    "--log_dir=",
    "--config_list=",
    "--object_store_memory=",
    "-m",
    "python",
    "",
)
words = st.builds(str.__add__, st.sampled_from(FLAGS), st.text(max_size=20))
SETTINGS = ("memory_usage_threshold", "min_memory_free_bytes", "object_spilling_config")
values = st.one_of(st.text(), st.floats(), st.integers(), st.none(), st.lists(st.none()))


@given(st.lists(words), st.dictionaries(st.sampled_from(SETTINGS), values))
def test_no_command_line_or_setting_gives_nonsense(command, config):
    assert describe("x", command, {}).program.isprintable()
    assert (flags := raylet_flags(command)) is None or flags.ray_session.isprintable()
    settings = ray_settings({}, system_config(command) | config)
    assert 0 <= settings.kill_threshold(1 << 30) <= 1 << 30


BODY = b"""# HELP x
# TYPE ray_owned_objects_size gauge
ray_owned_objects_size{State="Spilled",WorkerId="ab"} 2.5e+08
ray_owned_objects_size{State="InPlasma",WorkerId="ab"} 7.0
ray_owned_objects_size{State="InMemory",WorkerId="ab"} 9.0
ray_owned_objects_size{State="InPlasma",WorkerId=""} 5.0
ray_owned_objects_size{State="InPlasma",WorkerId="cd"} NaN
ray_object_store_used_memory{WorkerId=""} 11.0
"""


@given(st.integers(1, len(BODY)))
def test_rays_metrics_read_the_same_however_they_are_cut(size):
    pieces = [BODY[at : at + size] for at in range(0, len(BODY), size)]
    assert metrics_port.parse(pieces) == (True, 11, {"ab": {"spilled": 250_000_000, "memory": 7}})


def test_a_release_without_a_fallback_flag_spills_to_its_session_folder():
    flags = raylet_flags(["raylet", "--temp_dir=/t", "--session_dir=/t/s", "--node_id=ab"])
    assert (flags.fallback_dir, flags.default_spill_dir) == ("/t", "/t/s")
    assert flags.spill_folder == "ray_spilled_objects_ab"
