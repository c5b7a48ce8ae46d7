"""Features whose libraries are not installed by default."""

from importlib.util import find_spec

from .errors import Error


def lacking(*modules: str) -> list[str]:
    """Those of `modules` that are not installed. None is imported."""
    return [module for module in modules if find_spec(module) is None]


def require_extra(extra: str, *modules: str) -> None:
    """Raise Error, naming the extra to install, if one of `modules` is absent."""
    if absent := lacking(*modules):
        raise Error(f"This needs {', '.join(absent)}. Install the `{extra}` extra: pip install 'hf2gguf[{extra}]'.")
