"""What programs may rely on, as plain data. `python -m tests.release.surface` prints a release's snapshot."""

import dataclasses
import inspect
import json
import pkgutil

import typer

import jaxq
from jaxq import cli
from jaxq.engine.request import Sampling
from jaxq.image.model import Progress
from jaxq.serve.app import create_app
from jaxq.serve.catalogue import Catalogue
from jaxq.serve.guards import Access
from jaxq.serve.images import ImageBody, run_here
from jaxq.serve.metrics import Metrics
from jaxq.serve.protocols.chat import ChatBody
from jaxq.serve.protocols.completions import CompletionBody
from jaxq.text.tokenizer import Tokenizer

REQUIRED = "required"
BODIES = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/images/generations": ImageBody,
}


def surface():
    return {"python": python_names(), "commands": commands(), "routes": routes(), "bodies": bodies()}


def python_names():
    """Each public name's parameters, or None for what is not called."""
    found = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (jaxq, jaxq.kernels)
        for name in package.__all__
    }
    for name, value in list(found.items()):
        if inspect.isclass(value) and not issubclass(value, Exception):
            found |= {f"{name}.{key}": member for key, member in vars(value).items() if key[0] != "_"}
    found |= {f"model.tokenizer.{name}": getattr(Tokenizer, name) for name in ("encode", "decode")}
    found |= {"the options of generate": Sampling, "the argument of on_step": Progress}
    return {name: parameters(value) for name, value in found.items()}


def parameters(value):
    # Models come from `load`: only the classes that users build themselves have public constructors.
    is_record = inspect.isclass(value) and dataclasses.is_dataclass(value)
    if not (inspect.isfunction(value) or isinstance(value, classmethod) or is_record):
        return None
    signature = inspect.signature(getattr(value, "__func__", value))
    return [
        [p.name, p.kind.name, REQUIRED if p.default is p.empty else repr(p.default)]
        for p in signature.parameters.values()
    ]


def commands():
    """Arguments by position and flags by spelling, each with its default."""
    found = {}
    for name, function in cli._COMMANDS.items():
        app = typer.Typer(add_completion=False)
        app.command()(pkgutil.resolve_name(function))
        found[name], position = {}, 0
        for parameter in typer.main.get_command(app).params:
            spellings = parameter.opts + parameter.secondary_opts
            if parameter.param_type_name == "argument":
                position += 1
                spellings = [f"argument {position}"]
            default = REQUIRED if parameter.required else repr(parameter.default)
            found[name] |= dict.fromkeys(spellings, default)
    return found


def routes():
    app = create_app(Catalogue(), Metrics(), Access(host="127.0.0.1", api_key=None, origins=()), run_here)
    paths = app.openapi()["paths"]
    return sorted(f"{method.upper()} {path}" for path, methods in paths.items() for method in methods)


def bodies():
    def default(field):
        if field.is_required():
            return REQUIRED
        # A default that is itself an object of fields shows only that the field is optional.
        return "an object" if hasattr(field.default, "model_dump") else repr(field.default)

    return {
        path: {field.alias or name: default(field) for name, field in body.model_fields.items()}
        for path, body in BODIES.items()
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
