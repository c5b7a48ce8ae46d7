"""`python -m hf2gguf` is the hf2gguf command."""

from .cli.convert import main

if __name__ == "__main__":
    main(prog_name="hf2gguf")
