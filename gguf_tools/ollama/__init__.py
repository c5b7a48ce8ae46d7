"""What Ollama needs to run a GGUF file as its source runs: a Go template, parameters, and their Modelfile."""

from .modelfile import modelfile_text
from .settings import OllamaSettings, ollama_settings

__all__ = ["OllamaSettings", "modelfile_text", "ollama_settings"]
