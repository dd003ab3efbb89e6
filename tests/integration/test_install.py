"""The package as users install it, away from the checkout. The git install takes what is committed."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.command import disagg, lines

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_plans_and_with_the_engine_extra_generates(source, tmp_path, checkpoint):
    def pip(*arguments):
        subprocess.run([tmp_path / "env/bin/pip", *arguments, "-q", "-c", ROOT / "constraints.txt"], check=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    # Older releases of pip refuse a named requirement whose git URL has no host.
    url = ROOT.as_uri().replace("file://", "git+file://localhost")
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", tmp_path, url)
        url = next(tmp_path.glob("*.whl")).as_uri()
    installed = {"program": [tmp_path / "env/bin/disagg"], "cwd": tmp_path}
    common = ("--model", checkpoint("nemotron-moe"), "--context", "tp=2", "--generation", "pp=2")

    pip("install", f"disagg @ {url}")
    assert len(lines("plan", *common, "--tokens", 3, **installed)[0]["transfers"]) == 4
    assert "engine extra" in disagg("generate", *common, "--prompt-ids", "5,6,7", **installed).stderr

    assert "engine extra" in disagg("serve", *common, **installed).stderr
    assert disagg("doctor", **installed).returncode == 0
    subprocess.run([tmp_path / "env/bin/python", ROOT / "examples/join_pools.py"], check=True, cwd=tmp_path)

    pip("install", f"disagg[engine] @ {url}")
    (result,) = lines("generate", *common, "--prompt-ids", "5,6,7", "--max-tokens", 4, "--ignore-eos", **installed)
    assert len(result["token_ids"]) == 4 and result["transfer"]["state_bytes"] > 0
