import json
import re

import pytest
import yaml

from disagg.service.router.text import Language
from tests.deploy.containers import DEPLOY, ROOT, run
from tests.service.fakes import Stage, save_language

FOLDER = DEPLOY / "monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
QUERIES = [target["expr"].replace("$__rate_interval", "5m") for panel in PANELS for target in panel["targets"]]


def test_every_metric_that_an_alert_or_the_dashboard_names_is_exported(tmp_path):
    with Stage(Language(save_language(tmp_path))) as stage:
        context, generation = stage.worker("context"), stage.worker("generation")
        http, generation.failures = stage.router(context, generation), ["peer_lost"]
        for _ in range(2):
            http.complete([5])
        exported = set(re.findall(r"^disagg_\w+", http.open("/metrics").read().decode(), re.MULTILINE))
    named = set(re.findall(r"(?<!vllm:)disagg_\w+", " ".join([*QUERIES, *(rule["expr"] for rule in RULES)])))
    assert len(named) > 15 and named <= exported


def test_the_connector_declares_every_vllm_metric_that_the_dashboard_names():
    # The connector cannot be imported without vLLM, so this reads its text.
    source = "".join(path.read_text() for path in (ROOT / "disagg/connectors/vllm").rglob("*.py"))
    named = set(re.findall(r"(vllm:disagg_\w+)_(?:total|bucket)", " ".join(QUERIES)))
    assert len(named) == 3 and named <= set(re.findall(r"vllm:disagg_\w+", source))


@pytest.mark.deploy
def test_promtool_accepts_the_alerts_and_the_queries_and_tcp_raises_an_alert(tmp_path):
    run("promtool", "check", "rules", "--lint-fatal", FOLDER / "alerts.yaml")
    run("promtool", "check", "config", "--syntax-only", FOLDER / "prometheus.yaml")
    records = [{"record": f"query{index}", "expr": query} for index, query in enumerate(QUERIES)]
    (tmp_path / "queries").write_text(json.dumps({"groups": [{"name": "a", "rules": records}]}))
    run("promtool", "check", "rules", tmp_path / "queries")
    (rule,) = (rule for rule in RULES if rule["alert"] == "DisaggCacheOverTcp")
    fired = [{"exp_labels": rule["labels"], "exp_annotations": rule["annotations"]}]
    tests = [
        {
            "input_series": [{"series": f'disagg_transfer_bytes_total{{transport="{kind}"}}', "values": "0+9x20"}],
            "alert_rule_test": [{"eval_time": "15m", "alertname": rule["alert"], "exp_alerts": alerts}],
            "interval": "1m",
        }
        for kind, alerts in (("tcp", fired), ("rdma", []))
    ]
    (tmp_path / "tests").write_text(json.dumps({"rule_files": [str(FOLDER / "alerts.yaml")], "tests": tests}))
    run("promtool", "test", "rules", tmp_path / "tests")
