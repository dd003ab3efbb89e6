"""The entry point: the subcommands, and one line for each mistake."""

import signal
import sys
from typing import Annotated, NoReturn

import typer

from disagg.cli import bench, bench_serve, demo, doctor, generate, plan, secret, serve
from disagg.cli.output import printable
from disagg.cli.settings import Configurable
from disagg.errors import DisaggError
from transceiver import TransceiverError, __version__

_EXTRAS = {
    "engine": (
        *("transformers", "safetensors", "huggingface_hub", "tokenizers", "jinja2", "yaml", "prometheus_client"),
        *("grpc", "grpc_health", "grpc_reflection", "google", "cryptography", "aiohttp", "pydantic"),
    ),
    "bench": ("nixl_cu13", "matplotlib"),
}

app = typer.Typer(help="Move an LLM's KV and recurrent state between workers of any layout.", add_completion=False)
app.command()(plan.plan)
app.command(cls=generate.OrderedPrompts)(generate.generate)
app.command()(demo.demo)
app.command()(doctor.doctor)
for command in (serve.serve, serve.worker, serve.router):
    app.command(cls=Configurable)(command)
app.add_typer(secret.app, name="secret")
bench.app.command()(bench_serve.serve)
app.add_typer(bench.app, name="bench")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"disagg {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Declares the options that belong to no subcommand."""


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(typer.main.get_command(app).main(sys.argv[1:] or ["--help"], "disagg", standalone_mode=False))
    except (DisaggError, TransceiverError) as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        for extra, modules in _EXTRAS.items():
            if (error.name or "").partition(".")[0] in modules:
                _fail(f"this needs {error.name}; install disagg with its {extra} extra, as in pip install '.[{extra}]'")
        raise
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(128 + signal.SIGINT)
    except Exception as error:
        # typer does not export the base class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        _fail(f"{error.format_message().rstrip('.')}; see --help", 2)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"disagg: {printable(' '.join(message.split()))}", file=sys.stderr)
    sys.exit(status)
