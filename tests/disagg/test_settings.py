"""Settings from flags, the environment and a file, and the refusals that come before anything starts."""

import stat

import pytest
import typer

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
