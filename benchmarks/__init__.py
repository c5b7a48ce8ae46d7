"""Time us beside llama.cpp's tools. `docs/performance.md` has the method and the figures."""
