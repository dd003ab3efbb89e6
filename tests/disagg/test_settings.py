"""Settings from flags, the environment and a file, and the refusals that come before anything starts."""

import stat
from pathlib import Path

import pytest
import typer

import transceiver
from disagg.cli.main import app
from disagg.service.credentials import read_secrets

WORKER = ("worker", "--role", "context", "--model", "nowhere/none")
ROUTER = ("router", "--model", "nowhere/none", "--generation-worker", "127.0.0.1:1")


def parsed(name, *arguments):
    group = typer.main.get_command(app)
    return group.commands[name].make_context(name, list(map(str, arguments)), typer.Context(group)).params


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_beats_the_environment_which_beats_the_file(tmp_path, monkeypatch, encoding):
    lines = ["# ours", "model: no", "port: 1", "max_requests: 2", "max-output-tokens: 3", "no-api-key: yes", "host:"]
    lines += ["context-worker: 10:20", "generation-worker:", "  - a:1", '  - "[::1]:2"', ""]
    (tmp_path / "a.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    for name, value in {"PORT": "4", "MAX_REQUESTS": "5", "CONFIG": str(tmp_path / "a.yaml")}.items():
        monkeypatch.setenv(f"DISAGG_{name}", value)
    monkeypatch.setenv("DISAGG_ROUTER_SERVICE_HOST", "set by Kubernetes")
    monkeypatch.setenv("DISAGG_GENERATION_PORT", "tcp://10.0.0.1:9000")
    got = parsed("router", "--port", 6)
    assert (got["model"], got["port"], got["max_requests"], got["max_output_tokens"]) == ("no", 6, 5, 3)
    assert (got["no_api_key"], got["host"]) == (True, "127.0.0.1")
    assert (list(got["context_worker"]), list(got["generation_worker"])) == (["10:20"], ["a:1", "[::1]:2"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("\npool-sise: 1GB", "line 2: there is no setting 'pool-sise'; did you mean 'pool-size'?"),
        ("secret: do not show this", "give secret-file"),
        ("layout: tp=1\nlayout: tp=2", "set twice"),
        ("layout: [tp=1]", "one plain value"),
        ("max-queue: many", "max-queue"),
        ("- layout", "does not hold settings"),
        ("layout: 'do not show this", "not valid YAML"),
        ("[" * 5000, "nested too deeply"),
        ("#" * 300_000, "over 256 KiB"),
    ],
    ids=range(9),
)
def test_a_mistake_in_the_file_is_named(refused, tmp_path, text, words):
    (tmp_path / "a.yaml").write_text(text)
    line = refused(*WORKER, "--config", tmp_path / "a.yaml")
    assert words in line and "do not show" not in line


def every_flag():
    commands = typer.main.get_command(app).commands
    return [
        (name, flag, option)
        for name in ("serve", "worker", "router")
        for option in commands[name].params
        for flag in (*option.opts, *option.secondary_opts)
        if flag != "--config"
    ]


def test_every_flag_means_the_same_as_a_variable_and_in_the_file(tmp_path, monkeypatch):
    needed = {"serve": ["--model", "--context", "--generation"], "worker": ["--model", "--role"], "router": ["--model"]}
    choices = {
        "--role": "generation",
        "--device": "cpu",
        "--route": "ucx",
        "--engine": "vllm",
        "--require-transport": "shm",
    }
    assert {"--no-reuse", "--no-overlap", "--no-checksum", "--no-cuda-graphs"} < {flag for _, flag, _ in every_flag()}
    for command, flag, option in every_flag():
        others = [word for each in needed[command] if each != flag for word in (each, "context")]
        value = "1" if option.is_flag else choices.get(flag, "7")
        expected = parsed(command, *others, flag, *[value] * (not option.is_flag))
        (tmp_path / "a.yaml").write_text(f"{flag[2:]}: {value}")
        assert parsed(command, *others, "--config", tmp_path / "a.yaml") | {"config": None} == expected, flag
        with monkeypatch.context() as patch:
            patch.setenv(f"DISAGG_{flag[2:].replace('-', '_').upper()}", value)
            assert parsed(command, *others) == expected, flag


def test_a_switch_and_its_opposite_are_one_setting(refused, tmp_path, monkeypatch):
    (tmp_path / "a.yaml").write_text("no-reuse: true\nno-overlap: false\ncuda-graphs: off")
    got = parsed(*WORKER, "--config", tmp_path / "a.yaml")
    assert (got["reuse"], got["overlap"], got["cuda_graphs"]) == (False, True, False)
    monkeypatch.setenv("DISAGG_NO_REUSE", "0")
    assert parsed(*WORKER, "--config", tmp_path / "a.yaml")["reuse"] and not parsed(*WORKER, "--no-reuse")["reuse"]
    monkeypatch.setenv("DISAGG_REUSE", "0")
    assert "contradicts" in refused(*WORKER)
    monkeypatch.setenv("DISAGG_NO_REUSE", "perhaps")
    assert "DISAGG_NO_REUSE is a switch" in refused(*WORKER)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("DISAGG_LISTEN", "tcp://127.0.0.1:9000", "cannot read the address"),
        ("DISAGG_pool_size", "1GB", "did you mean DISAGG_POOL_SIZE?"),
        ("DISAGG_MAX_QUEUE", "many", "max-queue"),
    ],
)
def test_a_variable_that_cannot_be_used_is_not_passed_over(refused, monkeypatch, variable, value, words):
    monkeypatch.setenv(variable, value)
    assert words in refused(*WORKER)


def test_the_command_and_the_library_give_the_changelogs_version(command):
    assert command("--version") == (0, f"disagg {transceiver.__version__}\n", "")
    assert f"## {transceiver.__version__}" in (Path(__file__).parents[2] / "CHANGELOG.md").read_text()


def test_a_misspelt_variable_is_named(refused, monkeypatch):
    monkeypatch.setenv("DISAGG_SECRET_FILES", "x")
    assert "did you mean DISAGG_SECRET_FILE?" in refused(*WORKER)


def test_beyond_loopback_nothing_starts_without_its_secret_and_key(refused, monkeypatch):
    for flags in (("--listen", "0.0.0.0:0"), ("--listen", "[::]:0"), ("--advertise", "192.0.2.1")):
        assert "needs the cluster secret" in refused(*WORKER, *flags)
    for flags in (("--host", "0.0.0.0", "--no-api-key"), ("--context-worker", "192.0.2.1:1")):
        assert "needs the cluster secret" in refused(*ROUTER, *flags)
    monkeypatch.setenv("DISAGG_SECRET", "short")
    assert "can be guessed" in refused(*WORKER)
    monkeypatch.setenv("DISAGG_SECRET", "long enough for a secret")
    for command in (ROUTER, ("serve", "--model", "m", "--context", "tp=1", "--generation", "tp=1")):
        assert "needs an API key" in refused(*command, "--host", "0.0.0.0")


def test_addresses_and_ranges_that_cannot_work_are_refused(refused):
    assert "cannot read the address" in refused(*WORKER, "--listen", "9000")
    assert "cannot read the port range" in refused(*WORKER, "--port-range", "9-1")
    assert "cannot advertise" in refused(*WORKER, "--advertise", "localhost:1")
    assert "no generation worker" in refused("router", "--model", "m")


def test_a_new_secret_is_private_is_never_overwritten_and_reads_however_it_is_saved(command, refused, tmp_path):
    path = tmp_path / "new" / "secret"
    assert command("secret", "new", path) == (0, "", "")
    text, (secret,) = path.read_text(), read_secrets(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and "File exists" in refused("secret", "new", path)
    assert command("secret", "new", path, "--exist-ok")[0] == 0 and path.read_text() == text
    path.write_bytes(f"\ufeff {text.strip()} \r\n\r\nand another for rotation".encode())
    assert [each.name == secret.name for each in read_secrets(path)] == [True, False]
    path.write_text("\n")
    assert "is empty" in refused(*WORKER, "--secret-file", path)
