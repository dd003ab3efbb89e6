import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_generated_code_is_what_its_source_gives(tmp_path):
    subprocess.run(["make", "proto", f"RUN={sys.executable} -m", f"PROTO_OUT={tmp_path}"], cwd=ROOT, check=True)
    fresh = {path.name: path.read_text() for path in tmp_path.rglob("*_pb2*")}
    assert fresh == {path.name: path.read_text() for path in (ROOT / "disagg/service/rpc").glob("*_pb2*")} != {}
