"""The `jaxq` command."""

import gc
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import typer

from jaxq import __version__
from jaxq.errors import HostLostError, JaxqError
from jaxq.progress import showing_progress

_COMMANDS = {
    "serve": "jaxq.cli.serve:serve",
    "generate": "jaxq.cli.generate:generate",
    "chat": "jaxq.cli.generate:chat",
    "image": "jaxq.cli.image:image",
    "inspect": "jaxq.cli.inspect:inspect",
    "convert": "jaxq.cli.convert:convert",
    "calibrate": "jaxq.cli.calibrate:calibrate",
    "finetune": "jaxq.cli.finetune:finetune",
    "eval": "jaxq.cli.evaluate:evaluate",
    "plan": "jaxq.cli.plan:plan",
    "bench": "jaxq.cli.bench:bench",
    "cache": "jaxq.cli.cache:cache",
    "doctor": "jaxq.cli.doctor:doctor",
}


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs a command. A user's mistake exits with 2 and one line."""
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if arguments[0] == "--version":
        print("jaxq", __version__)
        sys.exit(0)
    # Imports and tracing make millions of objects that last, and the default of 700 keeps walking them.
    gc.set_threshold(100_000)
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(help="Run quantized models with JAX. `jaxq --version` prints the version.")(lambda: None)
    # Only the chosen command is imported, so that none needs another's packages.
    for name in [arguments[0]] if arguments[0] in _COMMANDS else _COMMANDS:
        app.command(name)(pkgutil.resolve_name(_COMMANDS[name]))
    try:
        with showing_progress(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            sys.exit(app(arguments, prog_name="jaxq", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _refuse(f"{error.format_message()} See --help.")
    except BrokenPipeError:
        sys.exit(1)
    except HostLostError as error:
        _refuse(str(error), status=1)
    except (JaxqError, OSError, FloatingPointError) as error:
        _refuse(str(error))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)


def _refuse(message: str, status: int = 2) -> NoReturn:
    print("jaxq:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(status)


def _show_warning(message: Warning | str, *location: Any, **options: Any) -> None:
    print(f"jaxq: warning: {message}", file=sys.stderr)
