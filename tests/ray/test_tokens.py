import pytest

from harness.fixture_tree import FixtureTree, write
from ray_memory_exporter.ray import tokens
from ray_memory_exporter.sources.procfs import Procfs

KUBERNETES = "RAY_ENABLE_K8S_TOKEN_AUTH=true"


@pytest.mark.parametrize(
    ("env", "token"),
    [
        ([KUBERNETES], "projected"),
        ([KUBERNETES, "RAY_AUTH_TOKEN_PATH=/home/.ray/auth_token"], "at-home"),
        ([KUBERNETES, "RAY_AUTH_TOKEN=given"], "given"),
        ([], "at-home"),
    ],
)
def test_a_raylets_token_is_looked_for_in_rays_order(tmp_path, env, token):
    tree = FixtureTree(tmp_path)
    root = tree.raylet(env=["HOME=/home", *env])
    write(root / "home/.ray/auth_token", "at-home")
    # The links that an image and a projected volume really have.
    volume = root / "run/secrets/ray.io/serviceaccount"
    write(volume / "..2030_01_01/token", "projected")
    (volume / "..data").symlink_to("..2030_01_01")
    (volume / "token").symlink_to("..data/token")
    (root / "var").mkdir()
    (root / "var/run").symlink_to("/run")
    system = Procfs(str(tree.proc))
    assert list(tokens.raylets_token(system, system.processes()[100])) == [token]
