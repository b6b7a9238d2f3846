from harness.sandbox import ROOT
from tests.deploy.deploying import DEPLOY, output, tool


def test_shellcheck():
    scripts = [*DEPLOY.rglob("*.sh"), *DEPLOY.rglob("*.sbatch")]
    assert len(scripts) >= 5
    output(tool("shellcheck"), *scripts, ROOT / "scripts/fetch-kubernetes-tools.sh")
