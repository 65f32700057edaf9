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
    "batch": "jaxq.cli.batch:batch",
    "image": "jaxq.cli.image:image",
    "pull": "jaxq.cli.downloads:pull",
    "list": "jaxq.cli.downloads:list_models",
    "rm": "jaxq.cli.downloads:remove",
    "inspect": "jaxq.cli.inspect:inspect",
    "convert": "jaxq.cli.convert:convert",
    "calibrate": "jaxq.cli.calibrate:calibrate",
    "finetune": "jaxq.cli.finetune:finetune",
    "fold": "jaxq.cli.finetune:fold",
    "eval": "jaxq.cli.evaluate:evaluate",
    "plan": "jaxq.cli.plan:plan",
    "bench": "jaxq.cli.bench:bench",
    "cache": "jaxq.cli.cache:cache",
    "doctor": "jaxq.cli.doctor:doctor",
}

# The flags of llama.cpp, vLLM, SGLang, TGI and mlx-lm, under jaxq's flag or argument for the same thing.
_PEER_FLAGS = {
    "model": "-m --model --model-path --model-id -hf --hf-repo --hf-path",
    "prompt": "-p --prompt",
    "--context": "-c --ctx-size --ctx --n-ctx --num-ctx --max-model-len --context-length --max-total-tokens "
    "--max-seq-len --max-seq-length --max-kv-size",
    "--max-tokens": "-n --n-predict --predict --num-predict --max-new-tokens",
    "--max-batch": "-np --parallel --max-num-seqs --max-running-requests --max-batch-size",
    "--cache-memory": "--gpu-memory-utilization --mem-fraction-static --kv-cache-memory-bytes",
    "--kv-cache": "-ctk -ctv --cache-type-k --cache-type-v --kv-cache-dtype --kv-bits",
    "--quantize": "-q --quantization --q-bits --load-in-4bit --load-in-8bit --outtype",
    "--mesh": "-tp --tp --tp-size --tensor-parallel-size -dp --data-parallel-size --num-shard --tensor-split",
    "--adapter": "--lora --lora-modules --lora-paths --enable-lora --adapter-path",
    "--speculate": "-md --model-draft --draft-model --speculative-model --speculative-config",
    "--threads": "-t -tb --threads-batch --n-threads --num-threads --num-thread",
    "--name": "--served-model-name",
    "--models": "--models-dir",
    "--max-loaded": "--models-max",
    "--idle-unload": "--sleep-idle-seconds --keepalive --keep-alive",
    "--temperature": "--temp",
    "--repetition-penalty": "--repeat-penalty",
    "--system": "-sys --system-prompt",
    "--chat-template": "--chat-template-file",
    "--dialect": "--tool-call-parser --reasoning-parser",
    "--allow-origin": "--allowed-origins --cors-allow-origin",
    "--truncate-embeddings": "--auto-truncate",
    "--no-warm-up": "--no-warmup --skip-server-warmup",
}
# Their flags for what needs no asking here.
_NEEDLESS_FLAGS = {
    "jaxq puts the whole model on the accelerator, if there is one": "-ngl --n-gpu-layers --gpu-layers",
    "jaxq chooses the attention kernel": "-fa --flash-attn",
    "jaxq always uses the chat template, with its tools": "--jinja --enable-auto-tool-choice",
    "jaxq always caches prefixes": "--enable-prefix-caching",
    "jaxq embeds with any model whose files name a pooling": "--embedding --embeddings --is-embedding",
    "jaxq never runs a repository's code": "--trust-remote-code",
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
        _refuse(_peer_flag_hint(error, arguments) or f"{error.format_message()} See --help.")
    except BrokenPipeError:
        sys.exit(1)
    except HostLostError as error:
        _refuse(str(error), status=1)
    except (JaxqError, OSError, FloatingPointError) as error:
        _refuse(str(error))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)


def _peer_flag_hint(error: Any, arguments: Sequence[str]) -> str | None:
    """Advises on a flag that belongs to another program, where the nearest spelling would mislead."""
    if not (unknown := getattr(error, "option_name", None)) or not hasattr(error, "possibilities"):
        return None
    # Of `-ngl`, the parser reports only `-n`.
    flags = [argument.partition("=")[0] for argument in arguments]
    typed = unknown if unknown in flags else next((one for one in flags if one.startswith(unknown)), unknown)
    flag, problem = typed.lower().replace("_", "-"), f"No such option: {typed}"
    parameters = error.ctx.command.params
    own = {name for parameter in parameters for name in (*parameter.opts, *parameter.secondary_opts)}
    for reason, theirs in _NEEDLESS_FLAGS.items():
        if flag in theirs.split():
            return f"{problem}. Leave it out: {reason}."
    for ours, theirs in _PEER_FLAGS.items():
        if flag in theirs.split():
            if not ours.startswith("-"):
                return f"{problem}. Give the {ours} as an argument, with no flag. See --help."
            return f"{problem}. Use {ours}. See --help." if ours in own else f"{problem}. See --help."
    return None


def _refuse(message: str, status: int = 2) -> NoReturn:
    print("jaxq:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(status)


def _show_warning(message: Warning | str, *location: Any, **options: Any) -> None:
    print(f"jaxq: warning: {message}", file=sys.stderr)
